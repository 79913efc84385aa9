"""A supervisor's answer to a `Look`: it asks each rank, and knows when one of them last showed progress."""

import functools
import importlib.util
import linecache
import threading
import time
import traceback
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace

from ddp_launcher import whereabouts
from ddp_launcher.program.own_code import is_own_file
from ddp_launcher.protocol.program import Sources
from ddp_launcher.protocol.watch import SOME_NCCL_CALL, Frame, Look, RankView, Seen, Stack
from ddp_launcher.system import stacks
from ddp_launcher.system.extras import Extra, ExtraOff, off_on_error
from ddp_launcher.system.threads import Background

_ANSWER_WAIT_S = 2
_REMARKS = {"T": "is suspended", "t": "is held by a debugger", "D": "waits for a disk or a driver"}


class Lookout:
    def __init__(
        self,
        pids: Mapping[int, int],
        ask: Callable[[int, Look], None],
        log: Callable[[int, str], object],
        send: Callable[[Seen | ExtraOff], None],
        sources: Sources,
    ) -> None:
        """`pids` are by rank. `ask` sends a look to a rank and must not block, and `log` writes to a rank's log."""
        self._pids = dict(pids)  # of the ranks that have not exited
        self._ask, self._log, self._send, self._sources = ask, log, send, sources
        self._news = threading.Condition()
        self._unanswered: dict[int, deque[Look]] = {rank: deque() for rank in pids}
        self._answers: dict[int, RankView] = {}
        self._progress_at = time.monotonic()
        self._waiting: set[int] = set()  # the ranks that the last look found inside a collective

    def note_progress(self, rank: int) -> None:
        """A waiting rank's output and metrics come from its other threads, such as a monitor's or a progress bar's."""
        if rank not in self._waiting:
            self._progress_at = time.monotonic()

    def on_answer(self, view: RankView) -> None:
        with self._news:
            earlier = self._answers.get(view.rank)
            if view.activity != (earlier.activity if earlier else 0):
                self._progress_at = time.monotonic()
            self._answers[view.rank] = view
            self._unanswered[view.rank].popleft()
            self._news.notify_all()

    def on_exit(self, rank: int) -> None:
        with self._news:
            del self._pids[rank]
            self._news.notify_all()

    def answer(self, look: Look) -> None:
        """Returns at once, unless the ranks have to be read before the next command stops them."""
        if look.is_before_stop:
            self._send(self._look(look))
        else:
            self._background.call(lambda: self._send(self._look(look)))

    def log_stacks(self) -> None:
        """Blocks for a few seconds at most."""
        self._look(Look(0, in_full=True, is_logged=True))

    @functools.cached_property
    def _background(self) -> Background:
        """A short job gets no look, and so needs no thread."""
        return Background(on_error=traceback.print_exception)

    def _look(self, look: Look) -> Seen:
        views: list[RankView] = []
        with off_on_error(Extra.STACKS, self._send):
            views = self._read_ranks(look)
        # A rank with an unfinished call of NCCL's may well be running, and what it prints is then progress.
        self._waiting = {view.rank for view in views if view.waits_in and view.waits_in.name != SOME_NCCL_CALL}
        return Seen(look.number, tuple(views), time.monotonic() - self._progress_at)

    def _read_ranks(self, look: Look) -> list[RankView]:
        with self._news:
            for rank in self._pids:
                # Looks must not pile up at a rank that does not answer. Its late answer to an earlier one will do.
                if not any(earlier.in_full or not look.in_full for earlier in self._unanswered[rank]):
                    self._unanswered[rank].append(look)
                    self._ask(rank, look)
            self._news.wait_for(lambda: not any(self._unanswered[rank] for rank in self._pids), _ANSWER_WAIT_S)
            answers = {rank: self._answers[rank] for rank in self._pids if not self._unanswered[rank]}
            pids = dict(self._pids)
        views = [answers.get(rank) or _look_from_outside(rank, pid, look.in_full) for rank, pid in pids.items()]
        views = list(map(self._add_sources, views))
        for view in views if look.is_logged else ():
            self._log(view.rank, f"\n[{time.strftime('%F %T')}] {whereabouts.describe([view])}")
        return views

    def _add_sources(self, view: RankView) -> RankView:
        def completed(stack: Stack) -> Stack:
            return tuple(
                frame._replace(source=self._source(frame), is_users=is_own_file(frame.file)) for frame in stack
            )

        return replace(view, stack=completed(view.stack), other_stacks=tuple(map(completed, view.other_stacks)))

    def _source(self, frame: Frame) -> str:
        """The user's files may have been edited since the sweep began."""
        if (kept := self._sources.files.get(frame.file)) is None:
            return linecache.getline(frame.file, frame.line).strip()
        lines = importlib.util.decode_source(zlib.decompress(kept)).split("\n")
        return "".join(lines[frame.line - 1 : frame.line]).strip()


def _look_from_outside(rank: int, pid: int, in_full: bool) -> RankView:
    if not in_full:
        return RankView(rank)
    state, listener = stacks.state_of(pid), stacks.listener_of(pid)
    # A listener that does not answer cannot get the GIL. Without a listener, only a sleeping rank is safe to read.
    stands_still = state in ("R", "S", "D") if listener else state == "S"
    frames = stacks.dump_main_stack(pid, listener or pid) if stands_still else []
    remark = _REMARKS.get(state, "holds the GIL" if listener else "is loading the script")
    return RankView(rank, tuple(Frame(*frame) for frame in frames), remark=remark)
