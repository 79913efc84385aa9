"""Everything that the coordinator can be told."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ddp_launcher.coordinator.grants import Grant
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol.node import FromNode, NodeInfo, Stamp, Stop, ToNode

# From the sweep.


@dataclass(frozen=True)
class ExpectBatch:
    """A batch is being composed. Meanwhile, the fork servers can import the libraries for its first job."""

    first: Job
    size: int
    at_once: int | None  # the sweeper's own limit


@dataclass(frozen=True)
class Submit:
    job: Job
    last_status: JobStatus = JobStatus.WAITING  # from an earlier run of the sweep
    is_suspect: bool = False  # since before a scheduler requeued the sweep


@dataclass(frozen=True)
class RequestSlot:
    """Answered by one `SlotFree`, as soon as such a job could start or no job is left to wait for."""

    demand: Demand
    count: int = 1  # how many such jobs the client would start now, if there were room


@dataclass(frozen=True)
class PrunerAnswer:
    """The answer to a `MetricsLogged` with a question. The nodes get it as `Stop` or as `ContinueTrial`."""

    attempt_id: int
    question: int  # see `Metrics.question`
    prune: bool


@dataclass(frozen=True)
class CancelJob:
    num: int  # the job may be submitted later


@dataclass(frozen=True)
class Resize:
    """Let so many jobs run at once from now on. Running jobs finish. Answered by `Resized`."""

    n_jobs: int | None


@dataclass(frozen=True)
class TakeStacks:
    """Answered by one `StacksTaken`, also if the job is not running."""

    num: int


@dataclass(frozen=True)
class Halt:
    """Start no further job, and let the running jobs finish."""


@dataclass(frozen=True)
class StopSweep:
    """Start no further job, and stop the running jobs."""

    stop: Stop
    cause: str  # for the log, such as "SIGINT"


@dataclass(frozen=True)
class ForwardSignal:
    signum: int


# From the job store.


@dataclass(frozen=True)
class StartRecorded:
    """Ranks start only now, so a folder that they write to always has a record, even after a kill."""

    attempt_id: int
    stamp: Stamp
    first_started_at: float  # of the job's first attempt, also in an earlier run; `${now:}` shows it


# From a backend.


@dataclass(frozen=True)
class NodeAdded:
    info: NodeInfo
    send: Callable[[ToNode], None]  # it must not block


@dataclass(frozen=True)
class NodeLost:
    name: str
    reason: str
    are_jobs_at_fault: bool = False  # as when they used up the node's memory; each started job then uses a restart


@dataclass(frozen=True)
class NodeDropped:
    """The backend has given back a node that had no job."""

    name: str


@dataclass(frozen=True)
class NodeEvent:
    name: str
    message: FromNode


@dataclass(frozen=True)
class ReviewGrants:
    """Adds what an engine has granted since the last review. Answered by `GrantsReviewed`."""

    granted: Sequence[Grant]


@dataclass(frozen=True)
class WarnOnce:
    topic: str
    text: str


_FromSweep = ExpectBatch | Submit | RequestSlot | PrunerAnswer | CancelJob | Halt | StopSweep | ForwardSignal
_FromBackend = NodeAdded | NodeLost | NodeDropped | NodeEvent | ReviewGrants | WarnOnce
Input = _FromSweep | Resize | TakeStacks | StartRecorded | _FromBackend
