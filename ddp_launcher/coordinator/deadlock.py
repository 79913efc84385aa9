"""When the ranks' calls prove a deadlock.

gloo numbers the collectives of a process group on each rank, and pairs the calls that have the same number. If rank 0's
ninth call is a barrier and rank 1's is an all_reduce, neither can finish, whatever any thread calls later.

A call that is only missing proves nothing, since another thread, a timer or a callback may still make it.
"""

from collections.abc import Sequence

from ddp_launcher.protocol.watch import Collective, RankView


def is_deadlock(views: Sequence[RankView]) -> bool:
    """Whether some rank's main thread is blocked in a collective that can never finish."""
    pending = [call for view in views for call in view.pending]
    return any(_can_never_finish(view.waits_in, pending) for view in views if view.is_blocked and view.waits_in)


def _can_never_finish(call: Collective, pending: Sequence[Collective]) -> bool:
    in_group = [other for other in pending if (other.group, other.ranks) == (call.group, call.ranks)]
    # A member that is still at work on its own, perhaps on a checkpoint, gets to finish that first.
    have_all_come = len(in_group) == len(call.ranks)
    return have_all_come and any(other.number == call.number and _differ(call, other) for other in in_group)


def _differ(one: Collective, other: Collective) -> bool:
    """Sizes do not count: gloo takes a tensor of [2, 3] for one of [6]."""
    return one.name != other.name or bool(one.peer and other.peer and one.peer != other.peer)
