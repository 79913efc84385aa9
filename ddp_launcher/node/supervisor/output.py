"""Ranks' stdout and stderr: whole into a file, and line by line to the launcher's console."""

import errno
import fcntl
import os
import selectors
import struct
import termios
import threading
import time
import tty
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.node.supervisor.lines import LineSplitter
from ddp_launcher.protocol.node import Output, Printed, ProgressBar, Prompt, Terminal
from ddp_launcher.protocol.rank import Assignment

_CHUNK = 1 << 16
_TAIL = 1 << 17  # an abort's reason is followed by C++ frames and by the Python stacks of all threads
_PROGRESS_EVERY_S = 0.25


class _Log:
    def __init__(self, assignment: Assignment, send: Callable[[Printed], None]) -> None:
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
    def __init__(self, fd: int, assignment: Assignment, is_stderr: bool, log: _Log) -> None:
        self.fd, self.rank, self.is_stderr, self.log = fd, assignment.rank, is_stderr, log
        self.is_shown = assignment.is_shown
        self.can_prompt = bool(assignment.job.terminal and assignment.job.terminal.stdin)
        self.read_at = 0.0
        self.splitter = LineSplitter()
        self.tail = bytearray()


class Relay:
    def __init__(self, job: int, send: Callable[[Printed], None], on_output: Callable[[int], None]) -> None:
        self._job, self._send, self._on_output = job, send, on_output
        self._streams: list[_Stream] = []
        self._reading = threading.Lock()
        self._finished, self._finish = os.pipe()

    def open(self, assignment: Assignment) -> tuple[int, int]:
        """The ends that a rank writes its stdout and stderr to."""
        log = _Log(assignment, self._send)
        pipes = _open_pipe(assignment.job.terminal), _open_pipe(assignment.job.terminal)
        for is_stderr, (read_end, _) in zip((False, True), pipes, strict=True):
            os.set_blocking(read_end, False)
            self._streams.append(_Stream(read_end, assignment, is_stderr, log))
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
            pending = any(s.splitter.progress or (s.can_prompt and s.splitter.may_be_prompt) for s in self._streams)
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
        self._read(stdout)
        self._read(stderr)
        with self._reading:
            stderr.log.write(note.encode(errors="backslashreplace"))
            return stderr.tail.decode(errors="replace")

    def _read(self, stream: _Stream) -> bytes | None:
        with self._reading:
            if data := _read_all(stream.fd):
                stream.read_at = time.monotonic()
                self._on_output(stream.rank)
                stream.log.write(data)
                self._send_lines(stream, stream.splitter.feed(data))
            return data

    def _send_lines(self, stream: _Stream, lines: bytes) -> None:
        if lines:
            stream.tail += lines[-_TAIL:]
            del stream.tail[:-_TAIL]
            if stream.is_shown:
                self._send(Output(self._job, stream.rank, stream.is_stderr, lines.decode(errors="replace")))

    def _send_progress(self) -> None:
        with self._reading:
            for stream in self._streams:
                state, stream.splitter.progress = stream.splitter.progress, None
                if state and state.strip() and stream.is_shown:
                    self._send(ProgressBar(self._job, stream.rank, state.decode(errors="replace")))
                is_quiet = time.monotonic() - stream.read_at >= _PROGRESS_EVERY_S
                if stream.can_prompt and is_quiet and stream.splitter.may_be_prompt:
                    stream.is_shown = True
                    self._send(Prompt(self._job, stream.rank, stream.splitter.take_prompt().decode(errors="replace")))

    def _flush_all(self) -> None:
        for stream in self._streams:
            self._read(stream)
            self._send_lines(stream, stream.splitter.flush())


def _open_pipe(terminal: Terminal | None) -> tuple[int, int]:
    if not (terminal and terminal.size):
        return os.pipe()
    read_end, write_end = os.openpty()
    tty.setraw(write_end)  # otherwise the terminal would turn each \n into \r\n
    fcntl.ioctl(write_end, termios.TIOCSWINSZ, struct.pack("4H", *terminal.size, 0, 0))
    return read_end, write_end


def _read_all(fd: int) -> bytes | None:
    """All that is there, up to what a pipe can hold. None if there is nothing yet, and empty at the end."""
    data = b""
    try:
        while len(data) < _CHUNK and (piece := os.read(fd, 16 * _CHUNK)):  # a terminal gives 4 KB at a time
            data += piece
    except BlockingIOError:
        return data or None
    except OSError as error:
        if error.errno != errno.EIO:  # a terminal's way to say that it has ended
            raise
    return data
