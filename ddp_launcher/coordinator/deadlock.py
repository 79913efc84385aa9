"""When a job's deadlock is proven: no rank can ever go on.

A blocked rank can be woken only by another rank; rank/observer.py says when a rank counts as blocked. So if all
ranks are blocked at the same time, with nothing on its way between them, none of them will ever be woken.
"""

from collections.abc import Sequence

from ddp_launcher.protocol.watch import Collective, RankView


def is_deadlock(views: Sequence[RankView]) -> bool:
    """Takes every rank that has not exited. It is a proof once the same `blocked_since` is seen for some time."""
    if not any(view.waits_in for view in views) or any(view.blocked_since is None for view in views):
        return False
    entered = {view.rank: view.pending for view in views}
    # Once all its ranks have entered a collective, it may only be slow, as when it waits for a GPU.
    if any(_all_have_entered(collective, entered) for view in views for collective in view.pending):
        return False
    # A further thread may yet make a call that is missing. It cannot take back a call that does not match.
    has_other_threads = any(view.other_stacks for view in views)
    return not has_other_threads or all(_has_mismatch(view, entered) for view in views)


def _all_have_entered(collective: Collective, entered: dict[int, frozenset[Collective]]) -> bool:
    return all(any(_may_match(collective, other) for other in entered.get(rank, ())) for rank in collective.ranks)


def _has_mismatch(view: RankView, entered: dict[int, frozenset[Collective]]) -> bool:
    """Whether a peer has made another call in place of the one that this rank waits in."""
    own = view.waits_in
    if own is None or own.number is None:
        return False
    others = (other for rank in own.ranks for other in entered.get(rank, ()))
    return any(
        (other.group, other.number) == (own.group, own.number) and not _may_match(own, other) for other in others
    )


def _may_match(one: Collective, other: Collective) -> bool:
    """An argument that is unknown on one rank may be equal."""
    differences = (a and b and a != b for a, b in ((one.sizes, other.sizes), (one.peer, other.peer)))
    return (one.name, one.group, one.ranks) == (other.name, other.group, other.ranks) and not any(differences)
