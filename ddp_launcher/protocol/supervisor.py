"""Between a joblib worker and the supervisor of its attempt."""

from dataclasses import dataclass

from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import Assignment, ToRank
from ddp_launcher.system.channel import Channel


@dataclass(frozen=True)
class ForkRanks:
    """The worker's first message."""

    assignments: list[Assignment]


@dataclass(frozen=True)
class Started:
    """The answer to `ForkRanks`."""

    pids: list[int]


SupervisorCommand = ToRank | m.Signal
ToSupervisor = ForkRanks | SupervisorCommand
FromSupervisor = Started | m.Event
SupervisorChannel = Channel[FromSupervisor, ToSupervisor]  # the supervisor's end
