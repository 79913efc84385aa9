"""A rank's answer to a `Look`: where its threads are, and whether only another rank can wake it.

It runs on the listener's thread. While the rank's collectives go on, it reads only a few counters.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from types import FrameType

from ddp_launcher.compat.torch import recorder, waits
from ddp_launcher.compat.torch.group_hooks import GroupHooks
from ddp_launcher.program.own_code import is_in_python, is_own_file
from ddp_launcher.protocol.watch import Collective, Frame, Look, RankView, Stack
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error
from ddp_launcher.system.process import IS_LINUX
from ddp_launcher.system.stacks import state_of

# A script that sets so short a timeout may catch torch's error and go on. If it does not, the error ends the job.
_SHORT_TIMEOUT = timedelta(minutes=2)
# How much a blocked rank may use between two looks: its main thread in seconds, and all threads as a share of a core.
_MAIN_THREAD_CPU_S, _PROCESS_CPU_SHARE = 0.002, 0.5


@dataclass(frozen=True)
class _Sample:
    """A rank that was found asleep in a collective."""

    view: RankView
    at: float
    main_thread_cpu_s: float
    process_cpu_s: float

    def continues(self, earlier: "_Sample") -> bool:
        return (
            (self.view.stack, self.view.activity) == (earlier.view.stack, earlier.view.activity)
            and self.main_thread_cpu_s - earlier.main_thread_cpu_s <= _MAIN_THREAD_CPU_S
            and self.process_cpu_s - earlier.process_cpu_s <= max(0.1, _PROCESS_CPU_SHARE * (self.at - earlier.at))
        )


class Observer:
    def __init__(self, rank: int, world_size: int, groups: GroupHooks, send: Callable[[ExtraOff], None]) -> None:
        """Make it on the main thread."""
        self._rank, self._world_size, self._groups, self._send = rank, world_size, groups, send
        self._main_thread = threading.get_ident()
        self._activity = 0
        self._unfinished: tuple[int, list[recorder.Entry]] = (0, [])  # with the activity at which they were read
        self._blocked: _Sample | None = None
        self._finished_at: float | None = None

    def note_finished(self) -> None:
        """The script is over, and this rank lives on only to serve its store."""
        self._finished_at = time.monotonic()

    def look(self, look: Look) -> RankView:
        """It never raises, since that would end the listener, and the rank would hear no `Stop`."""
        try:
            return self._look(look)
        except Exception as error:
            self._send(ExtraOff.after(Extra.STACKS, error))
            return RankView(self._rank, activity=self._activity, remark=f"is unreadable ({type(error).__name__})")

    def _look(self, look: Look) -> RankView:
        if self._finished_at is not None:
            return RankView(self._rank, blocked_since=self._finished_at, activity=self._activity, remark="has finished")
        earlier, self._blocked = self._blocked, None
        activity, is_silent = self._activity, False
        with off_on_error(Extra.HANG_WATCH, self._send):
            activity, is_silent = self._read_activity()
        is_moving, self._activity = activity != self._activity, activity
        if not look.in_full and (is_moving or not self._groups.were_formed):  # so it is not stuck in a collective
            return RankView(self._rank, activity=activity)
        frames = sys._current_frames()  # noqa: SLF001  # a documented function
        main_frame = frames.pop(self._main_thread, None)
        frames.pop(threading.get_ident(), None)
        other_stacks = tuple(map(_stack_of, filter(_may_call_collectives, frames.values())))
        view = RankView(self._rank, _stack_of(main_frame), other_stacks, activity=activity)
        if any((frame.file, frame.function) == (threading.__file__, "_shutdown") for frame in view.stack):
            return replace(view, remark="waits for its other threads to end")
        if main_frame and self._groups.were_formed:
            # If torch's private names change, the stacks are still right, and no deadlock is proven.
            with off_on_error(Extra.HANG_WATCH, self._send):
                view = self._add_wait(view, main_frame, earlier, is_silent)
        if not view.waits_in and any(frame.function == "init_process_group" for frame in view.stack):
            return replace(view, waits_in=Collective("init_process_group", tuple(range(self._world_size))))
        return view

    def _read_activity(self) -> tuple[int, bool]:
        """`RankView.activity`, and whether it is known that no byte is on its way to a peer."""
        traffic = self._groups.gloo_traffic()
        collectives = recorder.count_collectives() if self._groups.were_formed else 0
        is_silent = self._groups.can_see_traffic and not any(connection.is_sending for connection in traffic)
        return collectives + sum(connection.moved_bytes for connection in traffic), is_silent

    def _add_wait(self, view: RankView, frame: FrameType, earlier: _Sample | None, is_silent: bool) -> RankView:
        if self._unfinished[0] != view.activity:
            self._unfinished = view.activity, recorder.unfinished_gloo()
        pending = waits.oldest_of_each_group(self._unfinished[1], self._groups.by_name)
        wait = waits.find_wait(frame, pending, self._groups.by_name)
        if wait is None or not _is_asleep(on_lock=not wait.is_on_store):
            return replace(view, waits_in=self._find_nccl_wait(frame), pending=frozenset(pending.values()))
        if not wait.collective.is_point_to_point:
            pending[wait.collective.group] = wait.collective
        view = replace(view, waits_in=wait.collective, pending=frozenset(pending.values()))
        if not (is_silent and wait.timeout > _SHORT_TIMEOUT and self._groups.are_gloo_among(self._world_size)):
            return view
        main_thread_cpu_s = time.clock_gettime(time.pthread_getcpuclockid(self._main_thread))
        sample = _Sample(view, time.monotonic(), main_thread_cpu_s, time.process_time() - time.thread_time())
        since = earlier.view.blocked_since if earlier and sample.continues(earlier) else sample.at
        self._blocked = replace(sample, view=replace(view, blocked_since=since))
        return self._blocked.view

    def _find_nccl_wait(self, frame: FrameType) -> Collective | None:
        if not self._groups.may_use_nccl:
            return None
        if call := waits.find_nccl_call(frame, self._groups.by_name):
            return call
        if recorder.has_unfinished_nccl():  # most of NCCL's calls return at once, so the thread stands at a later line
            return Collective("an NCCL collective", tuple(range(self._world_size)))
        return None


def _stack_of(frame: FrameType | None) -> Stack:
    walked = traceback.walk_stack(frame) if frame else ()
    return tuple(Frame(each.f_code.co_filename, line or 0, each.f_code.co_name) for each, line in walked)[::-1]


def _may_call_collectives(innermost: FrameType) -> bool:
    """Threads such as tqdm's or a data loader's call none. A `Timer` or a bare event loop may call anything."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    codes = [frame.f_code for frame in frames]
    is_timer = all(code.co_filename == threading.__file__ for code in codes) and "run" in (c.co_name for c in codes)
    is_pythons = all(is_in_python(os.path.dirname(code.co_filename)) for code in codes)
    if is_timer or (is_pythons and "run_forever" in (code.co_name for code in codes)):
        return True
    return any(is_own_file(frame.f_code.co_filename) or _can_reach_distributed(frame) for frame in frames)


def _can_reach_distributed(frame: FrameType) -> bool:
    """For installed code, such as a training framework or the user's own package."""
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("torch."):
        return module.startswith("torch.distributed.")
    torch_modules = {id(sys.modules[name]) for name in ("torch", "torch.distributed") if name in sys.modules}
    return not torch_modules.isdisjoint(map(id, list(frame.f_globals.values())))


def _is_asleep(*, on_lock: bool) -> bool:
    """Whether the main thread sleeps. gloo waits on a futex, which tells it from `time.sleep` and from a slow disk."""
    if not IS_LINUX:
        return True  # enough for a notice; nothing is proven without Linux's view of the connections
    if state_of(os.getpid()) != "S":
        return False
    with contextlib.suppress(OSError):
        kernel_function = Path("/proc/self/wchan").read_text()
        return not on_lock or "futex" in kernel_function or kernel_function == "0"  # some kernels hide the name
    return True
