"""Between the leader and a follower."""

from dataclasses import dataclass

from ddp_launcher.protocol.node import NodeInfo


@dataclass(frozen=True)
class Serve:
    """Makes a follower its host's node. It gets the cores of all the host's tasks."""

    info: NodeInfo
    cpus: frozenset[int]


@dataclass(frozen=True)
class RollCall:
    """A follower sends it straight back."""


@dataclass(frozen=True)
class Finish:
    exit_code: int
    reason: str


@dataclass(frozen=True)
class Leaving:
    reason: str
