"""What the coordinator publishes, for the job store, the console, the sweep and the backend."""

from collections import Counter
from dataclasses import dataclass

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.grants import Grant, Shape
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Capacity, Room
from ddp_launcher.coordinator.shared_files import Suspicion
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol.node import Collected, Metrics, Printed, Returned, Usage


@dataclass(frozen=True)
class JobQueued:
    job: Job
    retried_failure: Failure | None = None  # if it is queued again, for a retry
    starts: int = 0


@dataclass(frozen=True)
class JobStarting:
    """The ranks start once the job store has answered this with `StartRecorded`."""

    job: Job
    attempt_id: int
    ranks: int
    port: int
    hosts: list[str]
    devices: list[str]
    threads: int | None  # this and `versions` are rank 0's
    versions: dict[str, str]
    is_on_cluster: bool
    room: Room


@dataclass(frozen=True)
class FailureFound:
    """Sent at once, while the job's other ranks may still be stopping."""

    job: Job
    report: str


@dataclass(frozen=True)
class JobDoubted:
    """The job may have read another job's file by mistake. It goes on, and ends as `suspect`."""

    job: Job
    suspicion: Suspicion
    is_first: bool  # a checkpoint may have hundreds of files


@dataclass(frozen=True)
class CodeImported:
    job: Job
    files: frozenset[str]  # by one of its ranks


@dataclass(frozen=True)
class JobHeld:
    """The job has failed, and has no restart left. But its card or node may be at fault: see health.py.

    Once that is settled, the job is queued again or ends. Until then it takes no slot, and its record says `waiting`,
    so that no command takes it for finished.
    """

    job: Job
    failure: Failure


@dataclass(frozen=True)
class JobEnded:
    """Sent once for each job. The record, the log and Hydra's result all take the status from here."""

    job: Job
    status: JobStatus
    result: Returned | None  # rank 0's, if the job is done
    failure: Failure | None  # if it has failed in this run, or a signal from outside has interrupted it
    starts: int
    callbacks_ran: bool


@dataclass(frozen=True)
class MetricsLogged:
    """If `metrics.question` is set, the ranks wait in `log_metrics` until the client calls `Sweep.answer`."""

    job: Job
    attempt_id: int
    metrics: Metrics


@dataclass(frozen=True)
class MetricsCollected:
    job: Job
    collected: Collected


@dataclass(frozen=True)
class UsageMeasured:
    job: Job
    node: str
    usage: Usage


@dataclass(frozen=True)
class JobWatched:
    """Sent every few seconds while a job runs."""

    job: Job
    quiet_s: float  # since its last sign of progress
    stall: str | None  # where its ranks are, if that is longer than `stall_s`


@dataclass(frozen=True)
class StacksTaken:
    """The answer to `TakeStacks`."""

    num: int
    text: str


@dataclass(frozen=True)
class SlotFree:
    """The answer to `RequestSlot`."""


@dataclass(frozen=True)
class Resized:
    """The answer to `Resize`."""

    n_jobs: int | None
    running: int  # these jobs finish, even if they are more than `n_jobs`
    capacities: list[Capacity | None]  # for each size of job that is left; see `Placer.capacity`
    is_halted: bool  # no further job starts


@dataclass(frozen=True)
class GrantsReviewed:
    missing: Counter[Shape]  # what the backend should be asking its engine for
    spare: list[Grant]  # what it should give back
    nodes: frozenset[str]  # the nodes that the coordinator has not given up


@dataclass(frozen=True)
class Notice:
    text: str


JobEvent = (
    JobQueued
    | JobStarting
    | FailureFound
    | JobDoubted
    | CodeImported
    | JobHeld
    | JobEnded
    | MetricsLogged
    | MetricsCollected
    | UsageMeasured
    | JobWatched
)
SweepEvent = JobEvent | SlotFree | StacksTaken | Resized | GrantsReviewed | Notice | Printed
