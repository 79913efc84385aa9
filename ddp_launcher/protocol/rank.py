"""Between a supervisor and its ranks."""

from dataclasses import dataclass

from ddp_launcher.protocol.node import JobSpec, Returned, Start
from ddp_launcher.protocol.program import Program


@dataclass(frozen=True)
class Assignment:
    """All that one rank needs."""

    program: Program
    job: JobSpec
    start: Start
    rank: int
    world_size: int
    has_devices: bool
    environment: dict[str, str]
    cold_command: list[str]
    is_shown: bool  # on the console


@dataclass(frozen=True)
class ProvisionalResult:
    """A rank's task has returned, and its script goes on. This is its result if it then leaves by os._exit(0)."""

    returned: Returned


@dataclass(frozen=True)
class WaitingForPruner:
    """A rank asks its supervisor for a `ContinueTrial` that covers this question."""

    question: int


@dataclass(frozen=True)
class HangUp:
    """Some rank of a pruned job has not left its task, and may be waiting for the others in a collective."""


@dataclass(frozen=True)
class Lagging:
    """A rank of a pruned job is left to come to the `log_metrics` at which rank 0 has left. See `Stop.question`."""

    rank: int
