"""What both `LogMetrics` callbacks do with a framework's values: choose their step and name, and ask the pruner."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ddp_launcher.rank.metrics import log as metrics


class Forwarder:
    """Records each value at once, but asks the pruner only when the next batch begins.

    So a trial is never pruned at its last step, whether a limit, a timer or early stopping has ended it.
    """

    def __init__(self, step: str) -> None:
        if step not in ("auto", "epoch", "step"):
            raise ValueError(f"LogMetrics(step={step!r}) is not valid. Use auto, epoch or step.")
        self._unit = step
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

    def log_training(self, values: Mapping[str, Any], step: int, *, is_within_first_epoch: bool) -> None:
        self._training_names.update(values)
        self._last_step = step
        metrics.record(values, step)
        # Counted in whole epochs, such a value has step 0, however much or little the trial has trained.
        if not (is_within_first_epoch and self._unit == "epoch"):
            self._to_judge.append((values, step))

    def on_batch_start(self) -> None:
        while self._to_judge:
            metrics.ask_pruner(*self._to_judge.pop(0))

    def on_training_end(self) -> None:
        self._to_judge.clear()

    def log_outside(self, values: Mapping[str, Any], method: str, like_training: set[str]) -> None:
        """Values from a call of the Trainer's `method`, before or after training.

        A name that training has logged, or could have (`like_training`), gets a prefix such as `validate/`. The next
        call gets `validate_2/`, so that a test set's value never replaces that of a validation set either.
        """
        clashing = values.keys() & (like_training | self._training_names)
        self._outside_runs[method] += bool(clashing)
        prefix = method if self._outside_runs[method] == 1 else f"{method}_{self._outside_runs[method]}"
        named = {f"{prefix}/{name}" if name in clashing else name: value for name, value in values.items()}
        metrics.record(named, self._last_step)
