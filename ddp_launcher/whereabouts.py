"""Saying where ranks are: in a stall's notice, a deadlock's report, `hydra-ddp stacks` and a cancelled rank's log."""

import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from ddp_launcher.protocol.watch import Collective, Frame, RankView, Stack

_OUR_FOLDER = os.path.dirname(__file__) + os.sep
_FIRST_LIBRARY_FRAMES, _LAST_LIBRARY_FRAMES = 1, 4  # what is shown of a long run of them
_MOST_IN_SUMMARY = 3


def summarize(views: Sequence[RankView]) -> str:
    """One line. If some ranks wait for others, it names those others."""
    waiting = [view for view in views if view.waits_in]
    calls = {view.waits_in for view in views if view.waits_in}
    # A busy rank that has entered a call asynchronously does not hold that call up.
    awaited = [
        view for view in views if not view.waits_in and any(view.rank in call.ranks for call in calls - {*view.pending})
    ]
    if awaited:
        places = _grouped(awaited, _place)
        if len(places) > 1:
            return f"{_subject(waiting, 'wait')} for {_names(awaited)}: {_list_states(awaited, views)}"
        return f"{_subject(waiting, 'wait')} for {_names(awaited)}, which {_state(awaited, views)}"
    return _list_states(views, views)


def describe(views: Sequence[RankView]) -> str:
    """A paragraph for each group of ranks that stand at the same place."""
    lines: list[str] = []
    for equal in _grouped(views, lambda view: (_place(view), view.stack, view.other_stacks)):
        view = equal[0]
        lines += [f"{_names(equal).capitalize()} {_state(equal, views)}{':' * bool(view.stack)}", *_format(view.stack)]
        for stack in view.other_stacks:
            lines += [f"Another thread of {_names(equal)}:", *_format(stack)]
    return "\n".join(lines) + "\n"


def _list_states(some: Sequence[RankView], views: Sequence[RankView]) -> str:
    states = [f"{_names(equal)} {_state(equal, views)}" for equal in _grouped(some, _place)]
    more = len(states) - _MOST_IN_SUMMARY
    return "; ".join(states[:_MOST_IN_SUMMARY] + [f"and {more} more"] * (more > 0))


def _grouped(views: Iterable[RankView], key: Callable[[RankView], Hashable]) -> list[list[RankView]]:
    groups: dict[Hashable, list[RankView]] = {}
    for view in views:
        groups.setdefault(key(view), []).append(view)
    return list(groups.values())


def _place(view: RankView) -> Hashable:
    return view.waits_in or view.pending, view.remark, _line(view)


def _line(view: RankView) -> str:
    """The innermost line of the user's code."""
    frame = next((frame for frame in reversed(view.stack) if frame.is_users), view.stack[-1] if view.stack else None)
    return f"at {os.path.basename(frame.file)}:{frame.line}" if frame else ""


def _state(equal: Sequence[RankView], views: Sequence[RankView]) -> str:
    """The rest of a sentence that begins with these ranks."""
    view = equal[0]
    state = f"waits in {_name_call(view.waits_in, views)}" if view.waits_in else view.remark or "is"
    if len(equal) > 1:
        verb, space, rest = state.partition(" ")
        state = ("are" if verb == "is" else verb.removesuffix("s")) + space + rest
    words = [state, _line(view) or ("" if view.waits_in or view.remark else "not answering")]
    if view.pending and not view.waits_in:  # as after `async_op=True`
        words.append(f"with an unfinished {_name_call(view.pending[0], views)}")
    return " ".join(filter(None, words))


def _name_call(collective: Collective, views: Sequence[RankView]) -> str:
    """torch numbers its groups in the order in which they were formed, and the default group is 0."""
    words = [collective.name, collective.sizes, collective.peer]
    if collective.group not in ("", "0"):
        words.append(f"in group {collective.group} ({_name_ranks(collective.ranks)})")
    elif collective.name == "new_group" and len(collective.ranks) < len(views):
        words.append(f"of {_name_ranks(collective.ranks)}")
    return " ".join(filter(None, words))


def _subject(views: Sequence[RankView], verb: str) -> str:
    return f"{_names(views)} {verb}{'s' * (len(views) == 1)}"


def _names(views: Sequence[RankView]) -> str:
    return _name_ranks([view.rank for view in views])


def _name_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 0" or "ranks 0,2-7"."""
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {','.join(spans)}"


def _format(stack: Stack) -> Iterator[str]:
    """Like a traceback, from the user's first frame on, and without the launcher's own frames."""
    start = next((index for index, frame in enumerate(stack) if frame.is_users), 0)
    shown = [frame for frame in stack[start:-1] if not frame.file.startswith(_OUR_FOLDER)] + list(stack[-1:])
    for is_users, run in itertools.groupby(shown, lambda frame: frame.is_users):
        frames = list(run)
        hidden = 0 if is_users else len(frames) - _FIRST_LIBRARY_FRAMES - _LAST_LIBRARY_FRAMES
        if hidden > 1:
            yield from _format_frames(frames[:_FIRST_LIBRARY_FRAMES])
            yield f"  ... {hidden} more frames of libraries"
            frames = frames[-_LAST_LIBRARY_FRAMES:]
        yield from _format_frames(frames)


def _format_frames(frames: Iterable[Frame]) -> Iterator[str]:
    for frame in frames:
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.source:
            yield f"    {frame.source}"
