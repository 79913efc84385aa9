"""Ranks' stdout and stderr: whole into a file, and line by line to the launcher's console."""

import contextlib
import os
import re
import selectors
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.protocol import Assignment, Output, Progress

_CHUNK = 1 << 16
_TAIL = 1 << 14
_PROGRESS_EVERY_S = 0.25
_CURSOR_UP = b"\x1b[A"
# Cursor movement and erasing would act on other ranks' lines. Colours stay.
_CURSOR_CODES = re.compile(rb"\x1b\[[\d;?]*[A-Zhl]")


class LineSplitter:
    """Cuts a stream into finished lines and the latest state of a progress bar."""

    def __init__(self) -> None:
        self._open_line = b""
        self.progress: bytes | None = None

    def feed(self, data: bytes) -> bytes:
        lines, newline, self._open_line = (self._open_line + data).rpartition(b"\n")
        finished = lines + newline
        if b"\r" in finished or b"\x1b[" in finished:
            finished = b"".join(map(self._finish_line, lines.split(b"\n")))
        if b"\r" in self._open_line:
            self.progress = _last_state(self._open_line)
            self._open_line = self._open_line[max(0, self._open_line.rstrip(b"\r").rfind(b"\r")) :]
        return finished + self.flush() if len(self._open_line) > _CHUNK else finished

    def flush(self) -> bytes:
        line, self._open_line = _last_state(self._open_line), b""
        self.progress = None
        return line + b"\n" if line.strip() else b""  # an erased bar leaves spaces

    def _finish_line(self, line: bytes) -> bytes:
        if line.endswith(_CURSOR_UP):  # a nested bar, which moves down, draws and moves back up
            self.progress = _last_state(line)
            return b""
        self.progress = None
        return _last_state(line) + b"\n"


def _last_state(line: bytes) -> bytes:
    return _CURSOR_CODES.sub(b"", line).rstrip(b"\r").rpartition(b"\r")[2]


class _Log:
    def __init__(self, assignment: Assignment, send: Callable[[object], None]) -> None:
        self._job, self._rank = assignment.job.num, assignment.rank
        self._path = Path(assignment.job.console_log(self._rank, assignment.start.restart_count))
        self._send = send
        self._fd: int | None = None
        self._broken = False

    def write(self, data: bytes) -> None:
        if self._broken:
            return
        try:
            if self._fd is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            while data:
                data = data[os.write(self._fd, data) :]
        except OSError as error:  # a full disk must not block the rank
            self._broken = True
            self._send(Output(self._job, self._rank, True, f"Cannot write {self._path}: {error.strerror}\n"))


class _Stream:
    def __init__(self, fd: int, rank: int, is_stderr: bool, log: _Log) -> None:
        self.fd, self.rank, self.is_stderr, self.log = fd, rank, is_stderr, log
        self.splitter = LineSplitter()
        self.tail = b""


class Relay:
    def __init__(self, job: int, send: Callable[[object], None]) -> None:
        self._job, self._send = job, send
        self._streams: list[_Stream] = []
        self._reading = threading.Lock()
        self._finished, self._finish = os.pipe()

    def open(self, assignment: Assignment) -> tuple[int, int]:
        """The ends that a rank writes its stdout and stderr to."""
        log = _Log(assignment, self._send)
        pipes = os.pipe(), os.pipe()
        for is_stderr, (read_end, _) in zip((False, True), pipes, strict=True):
            os.set_blocking(read_end, False)
            self._streams.append(_Stream(read_end, assignment.rank, is_stderr, log))
        return pipes[0][1], pipes[1][1]

    def close(self) -> None:
        for fd in (self._finished, self._finish, *(stream.fd for stream in self._streams)):
            os.close(fd)

    def run(self) -> None:
        selector = selectors.DefaultSelector()
        selector.register(self._finished, selectors.EVENT_READ)
        for stream in self._streams:
            selector.register(stream.fd, selectors.EVENT_READ, stream)
        next_progress = 0.0
        while True:
            pending = any(stream.splitter.progress for stream in self._streams)
            for key, _ in selector.select(_PROGRESS_EVERY_S if pending else None):
                if key.data is None:
                    self._flush_all()
                    return
                if self._read(key.data) == b"":
                    selector.unregister(key.fd)
            if time.monotonic() >= next_progress:
                self._send_progress()
                next_progress = time.monotonic() + _PROGRESS_EVERY_S

    def finish(self) -> None:
        os.write(self._finish, b".")

    def drain(self, rank: int, note: str = "") -> str:
        """Pass on what a rank has written so far, add a note to its log, and give the end of its stderr."""
        stdout, stderr = (stream for stream in self._streams if stream.rank == rank)
        self._read(stdout)  # one read takes all that a pipe holds
        self._read(stderr)
        with self._reading:
            stderr.log.write(note.encode(errors="backslashreplace"))
        return stderr.tail.decode(errors="replace")

    def _read(self, stream: _Stream) -> bytes | None:
        with self._reading, contextlib.suppress(BlockingIOError):
            if data := os.read(stream.fd, 16 * _CHUNK):
                stream.log.write(data)
                self._send_lines(stream, stream.splitter.feed(data))
            return data
        return None

    def _send_lines(self, stream: _Stream, lines: bytes) -> None:
        if lines:
            stream.tail = (stream.tail + lines[-_TAIL:])[-_TAIL:]
            self._send(Output(self._job, stream.rank, stream.is_stderr, lines.decode(errors="replace")))

    def _send_progress(self) -> None:
        with self._reading:
            for stream in self._streams:
                state, stream.splitter.progress = stream.splitter.progress, None
                if state and state.strip():
                    self._send(Progress(self._job, stream.rank, state.decode(errors="replace")))

    def _flush_all(self) -> None:
        for stream in self._streams:
            self._read(stream)
            self._send_lines(stream, stream.splitter.flush())
