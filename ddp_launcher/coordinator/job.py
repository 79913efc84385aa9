"""A job as it is submitted, and what the coordinator knows of it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.protocol.node import JobSpec

_LONGEST_TITLE = 80


@dataclass(frozen=True, slots=True)
class Job:
    spec: JobSpec
    given: Sequence[str]  # the sweeper's overrides
    overrides: list[str]  # as shown
    demand: Demand
    timeout_s: float | None
    fingerprint: str
    resolved: str = ""  # see app/identity.py
    world_size: int = 1  # on the nodes that the sweep began with
    trial: dict[str, Any] | None = None  # what a search needs to take it up again
    shared: frozenset[str] = frozenset()  # overrides that its whole batch has

    @property
    def num(self) -> int:
        return self.spec.num

    @property
    def title(self) -> str:
        return describe(self.num, self.overrides, self.shared)


@dataclass(eq=False, slots=True)
class JobState:
    """What lasts from one attempt to the next."""

    job: Job
    restarts_left: int
    attempt_id: int | None = None  # None while the job waits
    starts: int = 0
    nodes_lost: int = 0
    first_start: datetime | None = None
    resolved: bytes | None = None  # see `protocol.Resolved`
    failure: Failure | None = None  # the latest attempt's
    may_still_run: bool = False  # an earlier attempt, on a node that is out of reach
    cancelled: bool = False
    stopped_as: str | None = None  # "pruned", or "cancelled" by the user; None for a signal or a halt
    callbacks_ran: bool = False


def describe(num: int, overrides: Sequence[str], shared: Container[str] = ()) -> str:
    """Short enough that what follows it in a line is still seen."""
    text = " ".join(overrides)
    if len(text) > _LONGEST_TITLE:
        own = [override for override in overrides if override not in shared] or overrides
        text = _shorten(" ".join(_shorten(override, _LONGEST_TITLE // 2) for override in own), _LONGEST_TITLE)
    return f"Job {num} ({text})" if text else f"Job {num}"


def _shorten(text: str, most: int) -> str:
    """From the middle, since paths differ at their end."""
    return text if len(text) <= most else f"{text[: most // 2 - 2]}...{text[1 - most // 2 :]}"
