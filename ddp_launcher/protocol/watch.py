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
# Most of NCCL's calls return at once. So the rank stands at a later line, and only a counter shows that one is left.
SOME_NCCL_CALL = "an NCCL collective"


@dataclass(frozen=True)
class Collective:
    """A call of torch.distributed that a rank has entered, and that has not finished."""

    name: str  # such as "all_reduce", "recv" or "new_group"
    ranks: tuple[int, ...]  # those that take part
    group: str = ""  # torch's name for the process group, if it is known
    # Each of these two is empty if it is not known, or if the call has none.
    sizes: str = ""  # such as "of [10, 4]"
    peer: str = ""  # such as "from rank 0"
    # Among the group's collectives, by gloo's flight recorder. It counts no `send` or `recv`.
    number: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RankView:
    rank: int
    stack: Stack = ()  # the main thread's; only if the look is `in_full`, or the rank may be in a deadlock
    other_stacks: tuple[Stack, ...] = ()  # of further threads that run the user's code or torch.distributed
    waits_in: Collective | None = None  # the call that the main thread seems to wait for
    is_blocked: bool = False  # it is certain that the main thread goes on only when that call has finished
    pending: tuple[Collective, ...] = ()  # the oldest unfinished collective of each gloo group
    activity: int = 0  # changes whenever the rank enters or finishes a call of torch.distributed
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
    quiet_s: float  # since one of them last printed, logged a metric, or changed its `activity`
