"""`ddp_launcher.log_metrics`, in a rank or in a worker that it has spawned."""

import json
import os
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from ddp_launcher.protocol.node import METRICS_FILE, Metrics
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank import children
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.metrics import values as metric_values
from ddp_launcher.rank.metrics.pruning import Pruning
from ddp_launcher.rank.metrics.spawned_worker import WorkerLog
from ddp_launcher.rank.reporter import Reporter

current: "MetricsLog | WorkerLog | None" = None  # a forked child has its parent's at first


def log(metrics: Mapping[str, Any], step: int | None, *, asks_pruner: bool = True) -> None:
    if own := _own_log():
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
        self._next_steps: dict[str, int] = {}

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
                self._reporter.send(Metrics(step, {name: metric_values.number(name, metrics[name])}, None, question))
            self._pruning.wait_for_answer(question)
        self._pruning.leave_if_due()

    def _record(self, metrics: Mapping[str, Any], step: int | None, question: int | None) -> None:
        values, step = metric_values.checked(metrics), metric_values.checked_step(step)
        if step is None:
            step = max((self._next_steps.get(name, 0) for name in values), default=0)
        self._next_steps.update(dict.fromkeys(values, step + 1))
        start = self._assignment.start
        line = (
            json.dumps({"step": step, **values, "_attempt": start.stamp.attempt, "_time": time.time()}).encode() + b"\n"
        )
        if not start.is_on_cluster:  # written here, a value outlasts a launcher that is killed a moment later
            self._append(line)
        self._reporter.send(Metrics(step, values, line if start.is_on_cluster else None, question))

    def _append(self, line: bytes) -> None:
        if self._file is None:
            os.makedirs(folder := self._assignment.job.output_dir, exist_ok=True)
            self._file = os.open(os.path.join(folder, METRICS_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.write(self._file, line)
