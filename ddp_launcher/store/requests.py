"""Requests to a sweep's leader, as empty files in its folder, so that they reach it from any host that shares it.

A file's name holds the request, and a token that makes each sending unique: `CancelJob-3.1767028867412-9f2c01ab`.
The leader removes the file once it has acted, and may later write a text under the same name in `.ddp/answers`.
A Slurm array has a leader in each allocation. Each leader leaves the requests that are meant for the others.
"""

import contextlib
import dataclasses
import functools
import os
import threading
import time
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.store.lock import lock_file
from ddp_launcher.system.files import read_latest, write_atomically
from ddp_launcher.system.threads import Background, start_thread

_LOOK_EVERY_S = 0.25
_STALE_S = 2
_LAST_ANSWERS_S = 5  # how long an ending sweep waits for its answers to be written


@dataclass(frozen=True)
class CancelSweep:
    pass


@dataclass(frozen=True)
class CancelJob:
    job: int


@dataclass(frozen=True)
class ShowStacks:
    job: int


@dataclass(frozen=True)
class Resize:
    n_jobs: int  # 0 stands for `auto`
    allocation: int = 0  # the index in a Slurm job array


@dataclass(frozen=True)
class WarnOfTimeLimit:
    """From a Slurm allocation's batch step to its own leader."""

    allocation: int  # the index in the job array


# Every field of a request is an integer that is not negative.
Request = CancelSweep | CancelJob | ShowStacks | Resize | WarnOfTimeLimit
Answer = Callable[[str], None]  # it returns at once, and any thread may call it


@dataclass(frozen=True)
class SentRequest:
    sweep_dir: Path
    name: str

    def is_waiting(self) -> bool:
        """Whether no leader has taken the request yet. If so, touches its file, so that `withdraw_stale` leaves it."""
        try:
            os.utime(_requests_in(self.sweep_dir) / self.name)
        except FileNotFoundError:
            return False
        return True

    def read_answer(self) -> str | None:
        # Listing the folder makes an NFS client drop its cached knowledge that the file is missing.
        with contextlib.suppress(FileNotFoundError):
            if self.name in os.listdir(_answers_in(self.sweep_dir)):
                return read_latest(_answers_in(self.sweep_dir) / self.name).decode()
        return None

    def withdraw(self) -> None:
        """Removes the request and its answer, where they exist and we are allowed to."""
        for folder in (_requests_in(self.sweep_dir), _answers_in(self.sweep_dir)):
            with contextlib.suppress(OSError):
                (folder / self.name).unlink()


def send(sweep_dir: Path, request: Request) -> SentRequest:
    """A leader takes the requests of one host in the order of sending."""
    words = [type(request).__name__, *map(str, dataclasses.astuple(request))]
    name = f"{'-'.join(words)}.{time.time_ns()}-{os.urandom(4).hex()}"
    _requests_in(sweep_dir).mkdir(exist_ok=True)
    (_requests_in(sweep_dir) / name).touch()
    return SentRequest(sweep_dir, name)


def withdraw(sweep_dir: Path, request: Request) -> None:
    """Removes every waiting request that equals this one."""
    for name, waiting in _list_waiting(sweep_dir):
        if waiting == request:
            SentRequest(sweep_dir, name).withdraw()


def withdraw_stale(sweep_dir: Path) -> None:
    """Removes an earlier run's requests and answers. A command that still waits keeps touching its request."""
    for folder in (_requests_in(sweep_dir), _answers_in(sweep_dir)):
        with contextlib.suppress(OSError):
            now = lock_file(sweep_dir).stat().st_mtime  # by the file server's clock: we have just written this file
            for path in folder.iterdir():
                if path.stat().st_mtime < now - _STALE_S:
                    path.unlink()


@contextlib.contextmanager
def taking_requests(sweep_dir: Path, take: Callable[[Request, Answer], bool]) -> Iterator[None]:
    """Calls `take` for each request, old or new. `take` returns whether the request was meant for this leader."""
    is_over = threading.Event()
    taken: set[str] = set()  # remembered, since we may not be allowed to remove another user's file
    writer = Background(on_error=lambda _: None)  # the command reports an answer that never comes

    def write_answer(name: str, text: str) -> None:
        _answers_in(sweep_dir).mkdir(exist_ok=True)
        write_atomically(_answers_in(sweep_dir) / name, text.encode(errors="backslashreplace"))

    def answer(name: str, text: str) -> None:
        writer.call(write_answer, name, text)

    def look() -> None:
        for name, request in _list_waiting(sweep_dir):
            if name not in taken and take(request, functools.partial(answer, name)):
                taken.add(name)
                with contextlib.suppress(OSError):
                    (_requests_in(sweep_dir) / name).unlink()

    def watch() -> None:
        while not is_over.wait(_LOOK_EVERY_S):
            look()

    look()
    start_thread(watch)
    try:
        yield
    finally:
        is_over.set()
        writer.close(_LAST_ANSWERS_S)


def _list_waiting(sweep_dir: Path) -> list[tuple[str, Request]]:
    """The requests with their file names, oldest first. Files that hold no request are skipped."""
    kinds = {kind.__name__: kind for kind in typing.get_args(Request)}
    found = []
    with contextlib.suppress(OSError):
        for name in sorted(os.listdir(_requests_in(sweep_dir)), key=lambda name: name.partition(".")[2]):
            kind, *numbers = name.partition(".")[0].split("-")
            with contextlib.suppress(KeyError, TypeError, ValueError):
                found.append((name, kinds[kind](*map(int, numbers))))
    return found


def _requests_in(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "requests"


def _answers_in(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "answers"
