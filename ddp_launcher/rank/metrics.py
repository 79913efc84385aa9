"""`ddp_launcher.log_metrics`, in a rank."""

import json
import operator
import os
import threading
import time
import warnings
from collections.abc import Mapping
from typing import Any

from ddp_launcher.protocol.node import METRICS_FILE, Metrics
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.pruning import Pruning
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.values import fitting_float, printable, short_repr

_OWN_KEYS = ("step", "_attempt", "_time")
_LARGEST_STEP = 2**53  # beyond it, neither a float nor the report page tells steps apart

current: "MetricsLog | None" = None


def log(metrics: Mapping[str, Any], step: int | None, *, asks_pruner: bool = True) -> None:
    if current and current.pid == os.getpid():
        current.log(metrics, step, asks_pruner)
    else:
        warnings.warn("log_metrics records nothing in a child process. Call it in the rank itself.", stacklevel=3)


def record(metrics: Mapping[str, Any], step: int) -> None:
    """For the frameworks' callbacks: as `log_metrics`, but the pruner is not asked until `ask_pruner`."""
    if current and metrics:
        log(metrics, step, asks_pruner=False)


def ask_pruner(metrics: Mapping[str, Any], step: int) -> None:
    """Takes what was given to `record`. If the pruner says no, the job ends here."""
    if current and current.pid == os.getpid():
        current.ask_pruner(metrics, step)


def is_old_search() -> bool:
    return current is not None and current.is_old_search


class MetricsLog:
    def __init__(self, assignment: Assignment, reporter: Reporter, listener: Listener, pruning: Pruning) -> None:
        self.pid, self.is_old_search = os.getpid(), assignment.job.is_old_search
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
                self._reporter.send(Metrics(step, {name: _number(name, metrics[name])}, None, question))
            self._pruning.wait_for_answer(question)
        self._pruning.leave_if_due()

    def _record(self, metrics: Mapping[str, Any], step: int | None, question: int | None) -> None:
        if not isinstance(metrics, Mapping):
            raise TypeError(f"log_metrics takes a dict such as {{'loss': 0.3}}, and got a {type(metrics).__name__}.")
        values = {_name(name): _number(name, item) for name, item in metrics.items()}
        step = max((self._next_steps.get(name, 0) for name in values), default=0) if step is None else _step(step)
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


def _name(key: object) -> str:
    name = printable(str(key))
    return f"{name}_" if name in _OWN_KEYS else name


def _number(name: object, value: Any) -> float:
    try:
        if isinstance(value, str | bytes):
            raise TypeError
        number = value.item() if hasattr(value, "item") else value
        return fitting_float(number) if type(number) is int else float(number)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"log_metrics: {name!r} is a {type(value).__name__}{shape}. Use a number or a tensor with one element."
        ) from None


def _step(step: Any) -> int:
    try:
        whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        whole = -1
    if not 0 <= whole <= _LARGEST_STEP:
        raise ValueError(f"log_metrics: step={short_repr(step)} is not valid. Use a whole number from 0 to 2**53.")
    return whole
