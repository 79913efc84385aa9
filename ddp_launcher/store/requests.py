"""Requests to the leader, as empty files in the sweep's folder, so that they reach it from any host that shares it.

The file's name is a job's number, which cancels that job, or `ALL`, which cancels the sweep. A scheduler's allocation
has a further name, with which its batch script warns the leader of the time limit.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ddp_launcher.store.lock import lock_file
from ddp_launcher.system.threads import start_thread

ALL = "all"
_LOOK_EVERY_S = 0.25
_STALE_S = 2


def send(sweep_dir: Path, name: str) -> Path:
    """The leader removes the file once it has acted."""
    _folder(sweep_dir).mkdir(exist_ok=True)
    (path := _folder(sweep_dir) / name).touch()
    return path


def latest_first(names: Iterable[str]) -> list[str]:
    """Highest job number first, so that a waiting job is cancelled before a running job frees a slot for it."""
    return sorted(names, key=lambda name: (len(name), name), reverse=True)


def withdraw(sweep_dir: Path, name: str) -> None:
    (_folder(sweep_dir) / name).unlink(missing_ok=True)


def withdraw_stale(sweep_dir: Path) -> None:
    """Removes the requests for an earlier run. A `hydra-ddp cancel` that still waits keeps touching its request."""
    with contextlib.suppress(OSError):
        now = lock_file(sweep_dir).stat().st_mtime  # by the file server's clock: we have just written this file
        for path in _folder(sweep_dir).iterdir():
            if path.stat().st_mtime < now - _STALE_S:
                path.unlink()


def is_waiting(request: Path) -> bool:
    """Whether no leader has taken the request yet. If so, touches it, so that `withdraw_stale` leaves it."""
    try:
        os.utime(request)
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def taking_requests(sweep_dir: Path, take: Callable[[str], bool]) -> Iterator[None]:
    """Calls `take` for each request, old or new. `take` returns whether the request was meant for this leader."""
    is_over = threading.Event()
    taken: set[str] = set()  # remembered, since we may not be allowed to remove another user's file

    def look() -> None:
        with contextlib.suppress(OSError):
            for name in latest_first(os.listdir(_folder(sweep_dir))):
                if name in taken or take(name):
                    taken.add(name)
                    withdraw(sweep_dir, name)

    def watch() -> None:
        while not is_over.wait(_LOOK_EVERY_S):
            look()

    look()
    start_thread(watch)
    try:
        yield
    finally:
        is_over.set()


def _folder(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "requests"
