"""Where one process's collected values meet: each name gets one source, and frequent values travel in batches."""

import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ddp_launcher.protocol.metrics import Batch, CollectionPlan, Row
from ddp_launcher.rank.metrics import values as metric_values
from ddp_launcher.system.extras import Extra, ExtraOff

# A value is passed on at once, unless its name was passed on less than this long ago. Then it joins the next batch.
_BATCH_EVERY_S = 0.5
_OWN = "log_metrics"


class Collector:
    def __init__(
        self,
        plan: CollectionPlan,
        may_prune: Callable[[], bool],
        is_rank_0: Callable[[], bool],
        send: Callable[[Batch | ExtraOff], object],
        ask_pruner: Callable[[Mapping[str, Any], int], None],
    ) -> None:
        """`may_prune` says whether collected values may go to the pruner; see own_calls.py."""
        self.is_on = plan.is_on
        self.is_in_trainer = False  # if so, its callback asks the pruner, on all ranks at once
        self.is_in_sanity_check = False
        self._plan, self._is_rank_0, self._send, self._ask_pruner = plan, is_rank_0, send, ask_pruner
        self._may_prune = may_prune
        self._lock = threading.RLock()  # re-entrant, since a signal handler may log in the middle of another call
        self._sources: dict[str, str] = {}  # by name
        self._next_steps: dict[str, int] = {}
        self._points: list[tuple[str, str, float, int | None, bool]] = []
        self._due: dict[str, float] = {}  # by name, from when on a value is passed on at once
        self._pause_s, self._next_sign_of_life = _BATCH_EVERY_S, 0.0
        self._to_judge: tuple[Mapping[str, Any], int] | None = None

    def claim(self, metrics: Mapping[str, Any]) -> None:
        """The script logs these names itself, so no source may."""
        self._sources.update(dict.fromkeys(map(metric_values.name_of, metrics), _OWN))

    def add(self, source: str, values: Mapping[str, Any], step: Any, *, may_prune: bool = True) -> None:
        """It may run many times in each training step, so it leaves what it can to `flush`."""
        now, is_due = time.monotonic(), False
        step = step if step is None or type(step) is int else _whole(step)
        for name, value in values.items():
            try:
                number = value if type(value) is float else metric_values.number(name, value)
            except TypeError:  # an image, a table or text
                continue
            self._points.append((source, name, number, step, may_prune))
            is_due = is_due or now >= self._due.get(name, 0)
        if is_due:
            self.flush()

    def note_best(self, source: str | None, best_by: Mapping[str, str]) -> None:
        """`source` is None for a `LogMetrics` callback."""
        self.flush()
        own = {name: by for name, by in best_by.items() if self._sources.get(name) == (source or _OWN)}
        if own and self._is_rank_0():
            self._send(Batch(best_by=own))

    def note_progress(self) -> None:
        if self.is_on and (now := time.monotonic()) >= self._next_sign_of_life:
            self._next_sign_of_life = now + _BATCH_EVERY_S
            self.flush()
            self._send(Batch())

    def ask_pruner(self) -> None:
        """Asks about the latest value, if there is a new one. If the pruner says no, the job ends here."""
        # In another thread, only that thread would end. During an error, the job would pass for pruned, not failed.
        if self._to_judge and threading.current_thread() is threading.main_thread() and not sys.exc_info()[1]:
            (values, step), self._to_judge = self._to_judge, None
            if _OWN not in map(self._sources.get, values) and self._may_prune():
                self._ask_pruner(values, step)

    def on_training_end(self) -> None:
        self.is_in_trainer, self._to_judge = False, None
        self.flush()

    def flush(self) -> None:
        with self._lock:
            rows: list[Row] = []
            due = time.monotonic() + self._pause_s
            points, self._points = self._points, []
            for source, key, number, step, may_prune in points:
                name = metric_values.name_of(key)
                self._due[key] = 0 if name in self._plan.objectives else due
                if self._sources.setdefault(name, source) != source:  # a name belongs to the first that logs it
                    continue
                is_counted = step is None
                if step is None or not 0 <= step <= metric_values.LARGEST_STEP:
                    step = self._next_steps.get(name, 0)
                self._next_steps[name] = step + 1
                if may_prune and name == self._plan.watched_metric and self._plan.knows_step(is_counted):
                    self._to_judge = {name: number}, step
                last = rows[-1] if rows else None
                if (
                    last
                    and (last.source, last.step, last.is_counted) == (source, step, is_counted)
                    and name not in last.values
                ):
                    last.values[name] = number
                else:
                    rows.append(Row(source, step, {name: number}, is_counted))
            if rows and self._is_rank_0():
                self._send(Batch(rows))

    def finish(self) -> None:
        """From now on, nothing waits for a batch: the process may end at any time."""
        self._pause_s, self._due = 0, {}
        self.flush()

    def switch_off(self, error: Exception) -> None:
        self.is_on = False
        self.flush()
        self.report(error)

    def report(self, error: Exception) -> None:
        self._send(ExtraOff.after(Extra.COLLECTED_METRICS, error))


def _whole(step: Any) -> int | None:
    """TensorBoard takes a tensor as a step, and cuts 2.5 down to 2."""
    try:
        return int(step)
    except (TypeError, ValueError, OverflowError):
        return None
