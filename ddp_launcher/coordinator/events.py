"""What the coordinator tells its subscribers: the job store, the console and the sweep."""

from dataclasses import dataclass

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.protocol.node import Metrics, Printed, Returned


@dataclass(frozen=True)
class JobQueued:
    job: Job


@dataclass(frozen=True)
class JobStarting:
    """The ranks start once the job store has answered this with `Coordinator.on_recorded`."""

    job: Job
    attempt_id: int
    ranks: int
    port: int
    hosts: list[str]
    devices: list[str]
    threads: int | None  # this and `versions` are rank 0's
    versions: dict[str, str]
    is_on_cluster: bool


@dataclass(frozen=True)
class FailureFound:
    """Sent at once, while the job's other ranks may still be stopping."""

    job: Job
    report: str


@dataclass(frozen=True)
class JobRetrying:
    job: Job
    failure: Failure
    starts: int


@dataclass(frozen=True)
class JobEnded:
    """Sent once for each job. With neither a result nor a failure, the job was stopped."""

    job: Job
    result: Returned | None
    failure: Failure | None
    starts: int
    callbacks_ran: bool
    stopped_as: str | None = None


@dataclass(frozen=True)
class MetricsLogged:
    """One with a question must be answered with `Coordinator.answer`."""

    job: Job
    attempt_id: int
    metrics: Metrics


@dataclass(frozen=True)
class SlotFree:
    """The answer to `Coordinator.ask_for_slot`."""


@dataclass(frozen=True)
class ValueRejected:
    """The launcher cannot read a finished job's value, so the job counts as failed."""

    job: Job
    failure: Failure


@dataclass(frozen=True)
class Notice:
    text: str


SweepEvent = (
    JobQueued
    | JobStarting
    | FailureFound
    | JobRetrying
    | JobEnded
    | ValueRejected
    | MetricsLogged
    | SlotFree
    | Notice
    | Printed
)
