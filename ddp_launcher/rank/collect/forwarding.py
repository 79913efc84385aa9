"""What the frameworks' callbacks do with their values: choose the step and the name, and ask the pruner."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ddp_launcher.rank.metrics import log as metrics


class Forwarder:
    """Records each value at once, but asks the pruner only when the next batch begins.

    So a trial is never pruned at its last step, whether a limit, a timer or early stopping has ended it.
    """

    def __init__(self, step: str, source: str | None = None) -> None:
        """Without a `source`, the script has asked for the callback, and its values count as those of `log_metrics`."""
        if step not in ("auto", "epoch", "step"):
            raise ValueError(f"LogMetrics(step={step!r}) is not valid. Use auto, epoch or step.")
        self._unit, self.source = step, source
        self._to_judge: list[tuple[Mapping[str, Any], int]] = []
        self._training_names: set[str] = set()
        self._last_step = 0
        self._outside_runs: Counter[str] = Counter()

    def choose_step(self, updates: int, epoch: int, epochs_done: float | None, auto_unit: str) -> int:
        """`auto_unit` is what suits the Trainer: step, epoch, or percent (of an epoch)."""
        unit = self._unit if self._unit != "auto" else auto_unit
        if unit == "percent" and epochs_done is not None:
            return round(100 * epochs_done)
        return epoch if unit == "epoch" else updates

    def log_training(
        self, values: Mapping[str, Any], step: int, best_by: Mapping[str, str], *, is_within_first_epoch: bool
    ) -> None:
        """`best_by` is for `JobRecord.best_by`."""
        self._training_names.update(values)
        self._last_step = step
        self._record(values, step, may_prune=True)
        if best_by and (collector := metrics.collector()):
            collector.note_best(self.source, best_by)
        # Counted in whole epochs, such a value has step 0, however much or little the trial has trained.
        if not self.source and not (is_within_first_epoch and self._unit == "epoch"):
            self._to_judge.append((values, step))

    def on_batch_start(self) -> None:
        if collector := metrics.collector():
            collector.is_in_trainer = True
            collector.note_progress()
            collector.ask_pruner()
        while self._to_judge:
            metrics.ask_pruner(*self._to_judge.pop(0))

    def on_training_end(self) -> None:
        self._to_judge.clear()
        if collector := metrics.collector():
            collector.on_training_end()

    def note_progress(self) -> None:
        if collector := metrics.collector():
            collector.note_progress()

    def note_sanity_check(self, *, is_running: bool) -> None:
        """The module's hooks run in it too, and may call a tracker."""
        if collector := metrics.collector():
            collector.is_in_sanity_check = is_running

    def log_outside(self, values: Mapping[str, Any], method: str, like_training: set[str]) -> None:
        """Values from a call of the Trainer's `method`, before or after training.

        A name that training has logged, or could have (`like_training`), gets a prefix such as `validate/`. The next
        call gets `validate_2/`, so that a test set's value never replaces that of a validation set either.
        """
        clashing = values.keys() & (like_training | self._training_names)
        self._outside_runs[method] += bool(clashing)
        prefix = method if self._outside_runs[method] == 1 else f"{method}_{self._outside_runs[method]}"
        named = {f"{prefix}/{name}" if name in clashing else name: value for name, value in values.items()}
        self._record(named, self._last_step, may_prune=False)

    def _record(self, values: Mapping[str, Any], step: int, *, may_prune: bool) -> None:
        if not self.source:
            metrics.record(values, step)
        elif collector := metrics.collector():
            collector.add(self.source, values, step, may_prune=may_prune)
            collector.flush()


class Forwarding:
    """The base of the callbacks."""

    is_replaced = False  # by a `LogMetrics` callback, or by a later one of its kind

    def __init__(self, forwarder: Forwarder) -> None:
        self._forwarder = forwarder

    def call_hook(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._forwarder.source:
            method(self, *args, **kwargs)
        elif not self.is_replaced and (collector := metrics.collector()) and collector.is_on:
            try:
                method(self, *args, **kwargs)
            except Exception as error:
                collector.switch_off(error)


def hook(method: Callable[..., None]) -> Callable[..., None]:
    """For a callback's methods. A callback that the script has not asked for never fails the job."""
    return functools.wraps(method)(lambda self, *args, **kwargs: self.call_hook(method, *args, **kwargs))
