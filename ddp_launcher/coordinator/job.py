"""A job, as it is submitted to the coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def describe(num: int, overrides: Sequence[str]) -> str:
    return f"Job {num} ({' '.join(overrides)})" if overrides else f"Job {num}"
