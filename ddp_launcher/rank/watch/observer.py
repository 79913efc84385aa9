"""A rank's answer to a `Look`: where its threads are, and which of its collectives have not finished.

It runs on the listener's thread. While the rank's collectives go on, it reads only a few counters.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType

from ddp_launcher.compat.torch import recorder, waits
from ddp_launcher.compat.torch.group_hooks import DEFAULT_TIMEOUT, GroupHooks
from ddp_launcher.program.own_code import is_own_file
from ddp_launcher.protocol.watch import SOME_NCCL_CALL, Collective, Frame, Look, RankView, Stack
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error


class Observer:
    def __init__(self, rank: int, world_size: int, groups: GroupHooks, send: Callable[[ExtraOff], None]) -> None:
        """Make it on the main thread."""
        self._rank, self._all_ranks, self._groups, self._send = rank, tuple(range(world_size)), groups, send
        self._main_thread = threading.get_ident()
        self._activity = 0
        self._unfinished: tuple[int, list[recorder.Entry]] = (0, [])  # with the activity at which they were read
        self._has_finished = False

    def note_finished(self) -> None:
        """The script is over, and this rank lives on only to serve its store."""
        self._has_finished = True

    def look(self, look: Look) -> RankView:
        """It never raises, since that would end the listener, and the rank would hear no `Stop`."""
        try:
            return self._look(look)
        except Exception as error:
            self._send(ExtraOff.after(Extra.STACKS, error))
            return RankView(self._rank, activity=self._activity, remark=f"is unreadable ({type(error).__name__})")

    def _look(self, look: Look) -> RankView:
        if self._has_finished:
            return RankView(self._rank, activity=self._activity, remark="has finished")
        earlier_activity = self._activity
        with off_on_error(Extra.HANG_WATCH, self._send):
            self._activity = recorder.count_collectives() if self._groups.were_formed else 0
        may_be_in_a_collective = self._groups.were_formed and self._activity == earlier_activity
        if not (look.in_full or may_be_in_a_collective):
            return RankView(self._rank, activity=self._activity)
        frames = sys._current_frames()  # noqa: SLF001  # a documented function
        main_frame = frames.pop(self._main_thread, None)
        frames.pop(threading.get_ident(), None)
        view = RankView(self._rank, _stack_of(main_frame), activity=self._activity)
        other_stacks = tuple(map(_stack_of, frames.values()))
        if any((frame.file, frame.function) == (threading.__file__, "_shutdown") for frame in view.stack):
            return replace(view, other_stacks=other_stacks, remark="waits for its other threads to end")
        view = replace(view, other_stacks=tuple(filter(_is_worth_showing, other_stacks)))
        if main_frame and self._groups.were_formed:
            # If torch's private names change, the stacks are still right, and no deadlock is proven.
            with off_on_error(Extra.HANG_WATCH, self._send):
                view = self._add_calls(view, main_frame)
        if not view.waits_in and any(frame.function == "init_process_group" for frame in view.stack):
            return replace(view, waits_in=Collective("init_process_group", self._all_ranks))
        return view

    def _add_calls(self, view: RankView, frame: FrameType) -> RankView:
        groups = self._groups
        if self._unfinished[0] != view.activity:
            self._unfinished = view.activity, recorder.unfinished_gloo()
        unfinished = waits.unfinished_by_group(self._unfinished[1], groups.by_name)
        call = waits.find_call(frame, unfinished, groups.by_name)
        if not call and groups.may_use_nccl and recorder.has_unfinished_nccl():
            call = Collective(SOME_NCCL_CALL, self._all_ranks)
        oldest = {name: calls[0] for name, calls in unfinished.items()}
        if call and call.number is not None:
            oldest[call.group] = call  # the same entry, with the root that only the frame knows
        is_blocked = (
            call is not None
            and waits.is_blocking_collective(frame)
            and len(unfinished.get(call.group, ())) == 1  # so that entry of the recorder is the frame's own
            # A script that shortens the timeout may mean to catch torch's error, and go on.
            and groups.by_name[call.group].timeout >= DEFAULT_TIMEOUT
            and groups.are_gloo_among(len(self._all_ranks))
        )
        view = replace(view, waits_in=call, is_blocked=is_blocked, pending=tuple(oldest.values()))
        # Counted again: if the rank has gone on meanwhile, the frame and the entries may be of different calls.
        return replace(view, activity=recorder.count_collectives())


def _stack_of(frame: FrameType | None) -> Stack:
    walked = traceback.walk_stack(frame) if frame else ()
    return tuple(Frame(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in walked)[::-1]


def _is_worth_showing(stack: Stack) -> bool:
    """The threads of libraries, such as tqdm's or a data loader's, would only make each report longer."""
    return any(is_own_file(frame.file) or "/torch/distributed/" in frame.file for frame in stack)
