"""The launcher's stdout and stderr, shared by its log, the ranks' lines and the live view."""

import contextlib
import functools
import logging
import math
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from ddp_launcher.compat.own_log import OUR_LOG
from ddp_launcher.protocol.node import Output, Printed, Prompt, Terminal
from ddp_launcher.report.writer import Writer, can_redraw, is_same_file, is_terminal
from ddp_launcher.store.record import JobRecord

if TYPE_CHECKING:
    from ddp_launcher.report.live import LiveView

_PLAIN_PROGRESS_EVERY_S = 5
_MOST_BACKLOG = 64 << 20
_STALLED_S = 10  # at the sweep's end, a reader that takes nothing for this long is given up


class Console:
    """Output is written in the background, so a pager or a full pipe blocks no caller for long."""

    def __init__(self) -> None:
        self._writer = Writer()
        # One writer for each file: a file's lines keep their order, and a stalled stdout does not hold up stderr.
        self._error_writer = self._writer if is_same_file(sys.stdout, sys.stderr) else Writer()
        self._lock = threading.RLock()
        self._live: LiveView | None = None
        self._live_until = contextlib.ExitStack()
        self._progress: dict[int, dict[int, str]] = {}  # job -> rank -> its bar
        self._next_bar: dict[tuple[int, int], float] = {}  # when a rank's bar may be printed as a line again
        self._is_skipping = False

    def __enter__(self) -> "Console":
        """Route log records through our writers. Hydra's handler writes directly, and would block on a full pipe."""
        self._flush()
        handlers: list[Any] = [
            h for h in logging.root.handlers + OUR_LOG.handlers if isinstance(h, logging.StreamHandler)
        ]
        self._streams = {h: h.stream for h in handlers if h.stream in (sys.stdout, sys.stderr)}
        for handler, stream in self._streams.items():
            handler.stream = _Stream(stream, functools.partial(self.write, is_stderr=stream is sys.stderr))
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for handler, stream in self._streams.items():
            handler.stream = stream
        with contextlib.ExitStack() as closing:
            for writer in {self._writer, self._error_writer}:
                closing.callback(writer.close)
            for writer in {self._writer, self._error_writer}:
                writer.wait(_STALLED_S, most_s=2 if kind is SystemExit else math.inf)

    def write(self, text: str, *, is_stderr: bool = False) -> None:
        stream = sys.stderr if is_stderr else sys.stdout
        with self._lock:
            if self._live and is_terminal(stream):
                self._live.print(text)
            elif stream:
                (self._error_writer if is_stderr else self._writer).write(stream, text)

    def show_rank(self, event: Printed) -> None:
        if not self._has_room():
            return
        prefix, key = f"[job {event.job} rank {event.rank}] ", (event.job, event.rank)
        if isinstance(event, Output):
            if event.is_stderr:
                self._progress.get(event.job, {}).pop(event.rank, None)
            self.write(prefix + event.text[:-1].replace("\n", "\n" + prefix) + "\n", is_stderr=event.is_stderr)
        elif isinstance(event, Prompt):
            self._live_until.close()  # the live view would draw over the prompt, and over what the user types
            self.write(prefix + event.text)
        elif self._live:
            self._progress.setdefault(event.job, {})[event.rank] = event.text
        elif (now := time.monotonic()) >= self._next_bar.get(key, 0):
            self._next_bar = {other: due for other, due in self._next_bar.items() if due > now}
            self._next_bar[key] = now + _PLAIN_PROGRESS_EVERY_S
            self.write(f"{prefix}{event.text}\n", is_stderr=True)

    def forget_progress(self, job: int) -> None:
        self._progress.pop(job, None)

    def _has_room(self) -> bool:
        has_room = max(self._writer.backlog, self._error_writer.backlog) < (
            _MOST_BACKLOG // 2 if self._is_skipping else _MOST_BACKLOG
        )
        if not (has_room or self._is_skipping):
            self.write("The console cannot keep up, and skips lines. Each job's console folder has them all.\n")
        self._is_skipping = not has_room
        return has_room

    def terminal(self, progress: str, jobs: int) -> Terminal | None:
        """What ranks get of our terminal: libraries draw progress bars only on one, and pdb needs the keyboard."""
        size = None
        if _can_show_live(progress):
            columns, rows = shutil.get_terminal_size()
            size = rows, max(20, columns - len("[job 100 rank 0] "))
        stdin = os.ttyname(0) if jobs == 1 and os.isatty(0) else None
        return Terminal(size, stdin) if size or stdin else None

    @contextlib.contextmanager
    def showing(self, records: Sequence[JobRecord], count: int | None, progress: str) -> Iterator[None]:
        """Shows the live view, if the terminal allows it, while a batch of up to `count` jobs runs."""
        with contextlib.ExitStack() as outer:
            outer.callback(self._flush)
            stack = outer.enter_context(self._live_until)
            if _can_show_live(progress):
                from ddp_launcher.report.live import LiveView

                screen = _Stream(sys.stdout, functools.partial(self._writer.write, sys.stdout))
                view = LiveView(records, count, self._progress, self._lock, screen)
                stack.enter_context(view.shown())
                self._set_live(view)
                stack.callback(self._set_live, None)
            yield

    def _set_live(self, view: "LiveView | None") -> None:
        with self._lock:
            self._live = view

    def _flush(self) -> None:
        """Keep our lines and the script's own in order, as long as the reader keeps up."""
        if self._writer.wait(1, most_s=1):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                sys.stdout.flush()

    def summary(self, records: Sequence[JobRecord], sweep_dir: Path, damaged: Sequence[Path] = ()) -> None:
        if records:
            from ddp_launcher.report.table import render_table

            self._flush()
            self.write(render_table(records, sweep_dir, is_live=False, damaged=damaged))


class _Stream:
    """Looks like a stream to logging and to rich, and hands what they write to a function."""

    def __init__(self, like: TextIO, write: Callable[[str], None]) -> None:
        self._like, self.write = like, write
        self.encoding = getattr(like, "encoding", None)

    def flush(self) -> None:
        """The Writer flushes after each write."""

    def isatty(self) -> bool:
        return is_terminal(self._like)


def _can_show_live(progress: str) -> bool:
    return progress != "plain" and can_redraw(sys.stdout)
