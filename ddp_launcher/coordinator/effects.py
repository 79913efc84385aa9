"""What an attempt asks the coordinator to do. The attempt itself sends nothing, and has no clock."""

from dataclasses import dataclass
from enum import Enum, auto

from ddp_launcher.coordinator.events import SweepEvent
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.protocol.node import Command, EndAnswer


class Timer(Enum):
    FENCE_PASSED = auto()  # an earlier attempt's ranks on a lost node have had time to see the new record and end
    TIMEOUT = auto()
    LOOK = auto()  # the next round of looks into the ranks
    NO_CAUSE_FOUND = auto()  # a rank has lost a peer, and no report says why
    SIGNAL_EXPLAINED = auto()  # a rank's signal has had time to reach the launcher too
    PEERS_TRUSTED = auto()  # the other ranks have returned, and are not expected to fail any more
    END_OVERDUE = auto()  # all nodes should have sent `Ended` by now


@dataclass(frozen=True)
class Send:
    node: str
    command: Command


@dataclass(frozen=True)
class SetTimer:
    """Timers are never cancelled. When one is due, the attempt checks whether it still matters."""

    timer: Timer
    delay_s: float


@dataclass(frozen=True)
class Publish:
    event: SweepEvent


@dataclass(frozen=True)
class ReadyToStart:
    """All nodes are prepared."""


@dataclass(frozen=True)
class ReportFailure:
    failure: Failure


@dataclass(frozen=True)
class AnswerRank0:
    """The coordinator sends the answer, and marks it as not final if the job will be retried."""

    node: str
    end_answer: EndAnswer


@dataclass(frozen=True)
class GiveUpNode:
    node: str


@dataclass(frozen=True)
class EndAttempt:
    """Every node has sent `Ended`, or is lost. The coordinator then ends the job or queues it again."""


Effect = Send | SetTimer | Publish | ReadyToStart | ReportFailure | AnswerRank0 | GiveUpNode | EndAttempt
