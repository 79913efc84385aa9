"""`ddp_launcher.log_metrics`, in a rank or in a worker that it has spawned."""

import functools
import json
import os
import threading
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ddp_launcher.protocol.metrics import Batch, CollectionPlan
from ddp_launcher.protocol.node import METRICS_FILE, Collected, Metrics
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank import children
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.metrics import values as metric_values
from ddp_launcher.rank.metrics.collector import Collector
from ddp_launcher.rank.metrics.own_calls import may_log_itself
from ddp_launcher.rank.metrics.pruning import Pruning
from ddp_launcher.rank.metrics.spawned_worker import WorkerLog
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error

current: "MetricsLog | WorkerLog | None" = None  # a forked child has its parent's at first


def log(metrics: Mapping[str, Any], step: int | None, *, asks_pruner: bool = True) -> None:
    if own := _own_log():
        if isinstance(metrics, Mapping):
            own.collector.claim(metrics)
        own.log(metrics, step, asks_pruner)
    else:
        warnings.warn(
            "log_metrics records nothing in this child process. Call it in a rank, or in the workers that a one-rank "
            "job starts with mp.spawn.",
            stacklevel=3,
        )


def record(metrics: Mapping[str, Any], step: int) -> None:
    """For the frameworks' callbacks: as `log_metrics`, but the pruner is not asked until `ask_pruner`."""
    if (current or children.current) and metrics:
        log(metrics, step, asks_pruner=False)


def ask_pruner(metrics: Mapping[str, Any], step: int) -> None:
    """Takes what was given to `record`. If the pruner says no, the job ends here."""
    if own := _own_log():
        own.ask_pruner(metrics, step)


def collector() -> Collector | None:
    own = _own_log()
    return own.collector if own else None


def _own_log() -> "MetricsLog | WorkerLog | None":
    """None outside a sweep, and in a rank's child that is no spawned worker."""
    global current
    if not (current and current.pid == os.getpid()):
        if not ((family := children.current) and family.way_to_rank):
            return None
        current = WorkerLog(family.way_to_rank, family.stores)
    return None if isinstance(current, WorkerLog) and current.number is None else current


class MetricsLog:
    def __init__(self, assignment: Assignment, reporter: Reporter, listener: Listener, pruning: Pruning) -> None:
        self.pid = os.getpid()
        self._assignment, self._reporter, self._listener, self._pruning = assignment, reporter, listener, pruning
        self._lock = threading.RLock()  # re-entrant, since a signal handler may log in the middle of another call
        self._file: int | None = None
        self._next_steps: dict[str, int] = {}  # of the names that the script has logged itself
        job = assignment.job
        self.plan = CollectionPlan(
            job.collect_metrics, job.objectives, job.watched_metric, assignment.start.stamp.attempt == 1
        )
        self.collector = Collector(
            self.plan, self.may_prune, lambda: assignment.rank == 0, self.collect, self.ask_pruner
        )
        self._held: list[Metrics] = []  # collected values that the search gets once the script has ended
        self._has_finished = False

    def may_prune(self) -> bool:
        """Whether the search may get collected values while the job runs."""
        return not (self.plan.objectives and self._may_log_itself)

    @functools.cached_property
    def _may_log_itself(self) -> bool:
        return may_log_itself(self._assignment)

    def log(self, metrics: Mapping[str, Any], step: int | None, asks_pruner: bool = True) -> None:
        with self._lock:
            is_watched = isinstance(metrics, Mapping) and self._assignment.job.watched_metric in metrics
            question = self._pruning.next_question() if is_watched and asks_pruner else None
            if self._assignment.rank == 0:
                self._record(metrics, step, question)
            if question:
                self._pruning.wait_for_answer(question)
        if self._assignment.world_size > 1:
            self._listener.start()  # another rank may raise `optuna.TrialPruned`
        self._pruning.leave_if_due()

    def ask_pruner(self, metrics: Mapping[str, Any], step: int) -> None:
        """Sends the value again, with a question and without a line for the file."""
        if (name := self._assignment.job.watched_metric) is None or name not in metrics:
            return
        with self._lock:
            question = self._pruning.next_question()
            if self._assignment.rank == 0:
                values = {name: metric_values.number(name, metrics[name])}
                self._reporter.send(Metrics(step, values, None, question, is_repeat=True))
            self._pruning.wait_for_answer(question)
        self._pruning.leave_if_due()

    def collect(self, batch: Batch | ExtraOff) -> None:
        """It takes no lock, since another thread may be waiting for the pruner."""
        if isinstance(batch, ExtraOff):
            self._reporter.send(batch)
            return
        with off_on_error(Extra.COLLECTED_METRICS, self._reporter.send):
            last: dict[str, float] = {}
            lines, last_step = [], None
            for source, step, values, is_counted in batch.rows:
                if values := self._unclaimed(values):
                    lines.append(self._line(step, {**values, "_source": source}, is_counted))
                    last, last_step = last | values, step
                    if ranked := {name: values[name] for name in self.plan.objectives if name in values}:
                        is_known = self.plan.knows_step(is_counted)
                        self._held.append(Metrics(step, ranked, None, None, is_repeat=True, has_known_step=is_known))
            unwritten = self._write(b"".join(lines)) if lines else None
            self._reporter.send(Collected(last_step, last, unwritten, batch.best_by))
            if self._held and (self._has_finished or self.may_prune()):
                self._release()

    def finish(self) -> None:
        """The script has ended, so it is known which names it logs itself."""
        self.collector.finish()
        self._has_finished = True
        name, is_cut_short = self.plan.watched_metric, self._reporter.has_failed or self._listener.stop
        if not is_cut_short and any(name in self._unclaimed(each.values) for each in self._held):
            self._reporter.warn(
                f"The pruner is not asked about {name}, since your code has log_metrics or LogMetrics, and gives "
                f"{name} to neither. Pass it to log_metrics too."
            )
        self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        for each in held:
            if values := self._unclaimed(each.values):
                self._reporter.send(replace(each, values=values))

    def _unclaimed(self, values: dict[str, float]) -> dict[str, float]:
        return {name: value for name, value in values.items() if name not in self._next_steps}

    def _record(self, metrics: Mapping[str, Any], step: int | None, question: int | None) -> None:
        values, step = metric_values.checked(metrics), metric_values.checked_step(step)
        is_counted = step is None
        if step is None:
            step = max((self._next_steps.get(name, 0) for name in values), default=0)
        self._next_steps.update(dict.fromkeys(values, step + 1))
        line = self._write(self._line(step, values, is_counted))
        self._reporter.send(Metrics(step, values, line, question, has_known_step=self.plan.knows_step(is_counted)))

    def _line(self, step: int, values: Mapping[str, object], is_counted: bool) -> bytes:
        line = {"step": step, **values, "_attempt": self._assignment.start.stamp.attempt, "_time": time.time()}
        return json.dumps(line | {"_counted": True} if is_counted else line).encode() + b"\n"

    def _write(self, lines: bytes) -> bytes | None:
        """Returns them if the leader has to write them. Written here, they outlast a launcher that is killed."""
        if self._assignment.start.is_on_cluster:
            return lines
        self._append(lines)
        return None

    def _append(self, line: bytes) -> None:
        if self._file is None:
            os.makedirs(folder := self._assignment.job.output_dir, exist_ok=True)
            self._file = os.open(os.path.join(folder, METRICS_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.write(self._file, line)
