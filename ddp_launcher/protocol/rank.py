"""Between a supervisor and its ranks. Most of these messages are only passed on, from or to the coordinator."""

from dataclasses import dataclass

from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.files import FileUsed
from ddp_launcher.protocol.program import Program
from ddp_launcher.protocol.watch import Look, RankView
from ddp_launcher.system.channel import Channel
from ddp_launcher.system.extras import ExtraOff


@dataclass(frozen=True)
class Assignment:
    """All that one rank needs. The rank has it from the fork."""

    program: Program
    job: m.JobSpec
    start: m.Start
    rank: int
    world_size: int
    has_devices: bool
    environment: dict[str, str]
    cold_command: list[str]
    is_shown: bool  # whether the rank's output goes to the console


@dataclass(frozen=True)
class ProvisionalResult:
    """The task has returned, and the script goes on. This is the rank's result if it then leaves by os._exit(0)."""

    returned: m.Returned


@dataclass(frozen=True)
class GotSignal:
    """The rank is about to run its handler for this signal."""

    signum: int


Instruction = m.Stop | m.ContinueTrial | m.Resolved | m.EndAnswer | m.Release
ToRank = Instruction | Look
# What a rank says of its task's end. The supervisor fills in `stopped`.
TaskEnding = m.TaskEnded | m.Returned | m.Raised
FromRank = (
    TaskEnding
    | ProvisionalResult
    | GotSignal
    | RankView
    | ExtraOff
    | m.Pruned
    | m.Joining
    | m.Resolved
    | m.Metrics
    | m.Collected
    | m.CallingCallbacks
    | m.RankWarning
    | m.Imported
    | FileUsed
)
RankChannel = Channel[FromRank, ToRank]  # the rank's end
