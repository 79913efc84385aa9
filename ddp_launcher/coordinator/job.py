"""A job as it is submitted, and what the coordinator knows of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.protocol import JobSpec


@dataclass(frozen=True, slots=True)
class Job:
    spec: JobSpec
    given: Sequence[str]  # the sweeper's overrides
    overrides: list[str]  # as shown
    demand: Demand
    timeout_s: float | None
    fingerprint: str

    @property
    def num(self) -> int:
        return self.spec.num

    @property
    def title(self) -> str:
        return describe(self.num, self.overrides)


@dataclass(eq=False, slots=True)
class JobState:
    """What lasts from one attempt to the next."""

    job: Job
    restarts_left: int
    attempt_id: int | None = None  # None while the job waits
    starts: int = 0
    first_start: datetime | None = None
    resolved: bytes | None = None  # see `protocol.Resolved`
    failure: Failure | None = None  # the latest attempt's
    may_still_run: bool = False  # an earlier attempt, on a node that is out of reach
    cancelled: bool = False
    callbacks_ran: bool = False


def describe(num: int, overrides: Sequence[str]) -> str:
    return f"Job {num} ({' '.join(overrides)})" if overrides else f"Job {num}"
