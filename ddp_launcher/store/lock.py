"""The lock that a running sweep holds on its folder. The kernel releases it when the launcher ends."""

import contextlib
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from ddp_launcher.errors import LauncherError

log = logging.getLogger(__name__)


def lock_file(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "lock"


def take_lock(fd: int, sweep_dir: Path) -> None:
    deadline = time.monotonic() + 0.5  # `is_locked` holds the lock for an instant
    while True:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                owner = os.pread(fd, 200, 0).decode(errors="replace").strip()
                raise LauncherError(
                    f"{sweep_dir} belongs to a sweep that is still running ({owner}). "
                    "Wait for it, or choose another hydra.sweep.dir."
                ) from None
            time.sleep(0.02)
        except OSError as error:  # network file systems without locks say so by many different codes
            log.warning(f"{sweep_dir} cannot be locked ({error}): start no second sweep in it.")
            break
    with contextlib.suppress(OSError):
        os.ftruncate(fd, 0)
        os.write(fd, f"process {os.getpid()} on {socket.gethostname()}\n".encode())


@contextlib.contextmanager
def holding_lock(sweep_dir: Path) -> Iterator[None]:
    with lock_file(sweep_dir).open("a+b") as lock:
        take_lock(lock.fileno(), sweep_dir)
        yield


def is_locked(sweep_dir: Path) -> bool:
    try:
        with lock_file(sweep_dir).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
