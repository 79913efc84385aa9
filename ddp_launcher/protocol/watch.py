"""Looking into running ranks. The coordinator sends `Look` to each node, whose supervisor passes it on to the ranks."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    source: str = ""  # the supervisor fills in this and `is_users`
    is_users: bool = False  # and not a library's


Stack = tuple[Frame, ...]  # the innermost frame comes last


@dataclass(frozen=True)
class Collective:
    """A call of torch.distributed that a rank has entered, and that has not finished."""

    name: str  # such as "all_reduce", "recv" or "new_group"
    ranks: tuple[int, ...]  # those that take part
    group: str = ""  # torch's name for the process group, if it is known
    # These two must be equal on all ranks. Each is empty if it is not known, or if the call has none.
    sizes: str = ""  # such as "of [10, 4]"
    peer: str = ""  # such as "from rank 0"
    number: int | None = field(default=None, compare=False)  # among the group's calls, by the flight recorder
    is_point_to_point: bool = False  # these never match each other: a `send` needs a `recv`


@dataclass(frozen=True)
class RankView:
    rank: int
    stack: Stack = ()  # the main thread's; only if the look is `in_full`, or the rank may be in a deadlock
    other_stacks: tuple[Stack, ...] = ()  # of further threads that run the user's code or torch.distributed
    waits_in: Collective | None = None
    pending: frozenset[Collective] = frozenset()  # the oldest unfinished one of each process group
    # Set if only another rank can wake the main thread: the rank's own clock at the first look that found it so.
    # While this value stays the same, the thread has not run, and no byte has moved on the rank's connections.
    blocked_since: float | None = None
    activity: int = 0  # changes as the rank's collectives go on
    remark: str = ""  # such as "is suspended"


@dataclass(frozen=True)
class Look:
    number: int
    in_full: bool = False  # every rank's stack is wanted, also of a rank that is busy or does not answer
    is_logged: bool = False  # each rank's stack goes into its log too
    is_before_stop: bool = False  # a `Stop` follows, and waits until the ranks have been read


@dataclass(frozen=True)
class Seen:
    """A node's answer to a `Look`."""

    number: int
    ranks: tuple[RankView, ...]  # those that have not exited
    quiet_s: float  # since one of them last printed, logged a metric or got on with a collective
