"""Writing to stdout and stderr on a thread of its own, so that a reader that stalls holds up nothing else."""

import contextlib
import itertools
import math
import os
import select
import sys
import threading
import time
from typing import TextIO

from ddp_launcher.system.threads import start_thread

_PIECE = 1 << 13  # small, so that a slow reader is seen to make progress


class Writer:
    def __init__(self) -> None:
        self.backlog = 0  # characters that are not written yet
        self._queued: list[tuple[TextIO, str]] = []
        self._changed = threading.Condition()
        self._closed = False
        self._stream: TextIO | None = None  # the stream that is being written to
        self._last_progress = 0.0
        start_thread(self._run)

    def write(self, stream: TextIO, text: str) -> None:
        with self._changed:
            if not self.backlog:
                self._note_progress()
            self._queued.append((stream, text))
            self.backlog += len(text)
            self._changed.notify_all()

    def wait(self, stalled_s: float, most_s: float = math.inf) -> bool:
        """Waits until all is written. False if the reader stalls for `stalled_s`, or needs more than `most_s`."""
        deadline = time.monotonic() + most_s
        with self._changed:
            while self.backlog and (left_s := min(deadline, self._last_progress + stalled_s) - time.monotonic()) > 0:
                self._changed.wait(left_s)
            return not self.backlog

    def close(self) -> None:
        """Drops unwritten text. A stuck stream is redirected to /dev/null, or Python's last flush would hang."""
        with self._changed:
            self._closed, self._queued = True, []
            self._changed.notify_all()
            stuck = self._stream if self.backlog else None
        if stuck:
            for stream in [each for each in (sys.stdout, sys.stderr) if is_same_file(each, stuck)]:
                discard(stream)

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued or self._closed)
                queued, self._queued = self._queued, []
            if not queued:
                return
            for stream, entries in itertools.groupby(queued, key=lambda entry: entry[0]):
                self._stream, text = stream, "".join(entry[1] for entry in entries)
                self._write_now(stream, text)
                with self._changed:
                    self.backlog -= len(text)
                    self._changed.notify_all()

    def _write_now(self, stream: TextIO, text: str) -> None:
        """Never raises: a sweep outlives its console, and all output is in files too."""
        encoding = getattr(stream, "encoding", None) or "utf-8"
        try:
            data = memoryview(text.encode(encoding, "replace"))
            if stream not in (sys.__stdout__, sys.__stderr__):  # the script has replaced sys.stdout or sys.stderr
                stream.write(str(data, encoding))
                stream.flush()
                return
            # Bypass Python's buffer: a thread that is stuck with the buffer's lock makes Python abort at exit.
            while data:
                try:
                    data = data[os.write(stream.fileno(), data[:_PIECE]) :]
                except BlockingIOError:
                    select.select([], [stream], [])
                self._note_progress()
        except Exception:
            discard(stream)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def can_redraw(stream: TextIO | None) -> bool:
    return is_terminal(stream) and os.environ.get("TERM") != "dumb"


def is_same_file(one: TextIO, other: TextIO) -> bool:
    try:
        return os.path.sameopenfile(one.fileno(), other.fileno())
    except (OSError, ValueError, AttributeError):
        return False


def discard(stream: TextIO) -> None:
    """Redirects the stream to /dev/null. Otherwise Python's last flush would fail, and change the exit code."""
    with contextlib.suppress(OSError, ValueError, AttributeError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
