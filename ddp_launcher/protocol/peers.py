"""Between the leader and a follower."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ddp_launcher.protocol.node import FromNode, NodeInfo, ToNode


@dataclass(frozen=True)
class Member:
    """One launcher, with the resources that it brings to the sweep."""

    host: str
    rank: int | None
    node: str | None  # an engine's tasks on one node share it; any other launcher is a node of its own
    command: str
    devices: Sequence[str]
    cpus: Sequence[int]
    cores: int
    address: str = "127.0.0.1"
    chose_devices: bool = False
    most_ranks: int = sys.maxsize
    limit: str = ""
    cards: Mapping[str, str] = field(default_factory=dict)  # each device's identity, for an engine's task

    def __str__(self) -> str:
        return self.host if self.rank is None else f"{self.host} ({'task' if self.node else 'node'} {self.rank})"


@dataclass(frozen=True)
class Hello:
    """A follower's first message."""

    member: Member
    leader_address: str  # at which this follower has reached the leader


@dataclass(frozen=True)
class ServeNode:
    """Tells a launcher to start all the ranks of its host, with the cores of all the host's tasks."""

    info: NodeInfo
    cpus: frozenset[int]


@dataclass(frozen=True)
class Ping:
    """The leader asks whether a follower still lives, and the follower sends this straight back."""


@dataclass(frozen=True)
class Finish:
    """Tells a follower to stop its ranks and exit."""

    exit_code: int
    reason: str


@dataclass(frozen=True)
class Leaving:
    """A follower's last message."""

    reason: str


ToFollower = ServeNode | ToNode | Ping | Finish
ToLeader = Hello | FromNode | Ping | Leaving
