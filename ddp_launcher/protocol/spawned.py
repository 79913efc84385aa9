"""Between the rank of a one-rank job and the workers that it spawns. Each call has a connection of its own."""

from dataclasses import dataclass

from ddp_launcher.protocol.metrics import Batch
from ddp_launcher.system.extras import ExtraOff


@dataclass(frozen=True)
class Log:
    """Worker 0 has called `log_metrics`, or a framework's callback records its values."""

    pid: int
    values: dict[str, float]
    step: int | None
    question: int | None  # as in `node.Metrics`, but counted in this worker


@dataclass(frozen=True)
class Collect:
    """From a worker's collector."""

    pid: int
    batch: Batch | ExtraOff


@dataclass(frozen=True)
class AskPruner:
    """A framework's callback in worker 0 asks about values that it has recorded before."""

    pid: int
    values: dict[str, float]
    step: int
    question: int


@dataclass(frozen=True)
class AwaitAnswer:
    """Another worker has come to the call with this number, and waits for the answer that worker 0 gets."""

    pid: int
    question: int


@dataclass(frozen=True)
class Answer:
    is_pruned: bool
    is_late: bool = False  # worker 0 has not come to the same call in time


FromWorker = Log | Collect | AskPruner | AwaitAnswer
