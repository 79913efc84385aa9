"""Requests to cancel, as files in the sweep's folder, so that they reach the leader from any host that shares it."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ddp_launcher.store.files import write_atomically
from ddp_launcher.system.threads import start_thread

_LOOK_EVERY_S = 0.25


def request_cancel(sweep_dir: Path, jobs: list[int]) -> Path:
    """No job means the whole sweep. The leader removes the file once it has acted."""
    path = _folder(sweep_dir) / f"{secrets.token_hex(8)}.cancel"
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, " ".join(map(str, jobs)).encode())
    return path


@contextlib.contextmanager
def taking_requests(sweep_dir: Path, cancel: Callable[[list[int] | None], None]) -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_LOOK_EVERY_S):
            with contextlib.suppress(OSError, ValueError):
                for path in _folder(sweep_dir).glob("*.cancel"):
                    text = path.read_text()
                    path.unlink()
                    cancel([int(word) for word in text.split()] or None)

    for stale in _folder(sweep_dir).glob("*.cancel"):  # meant for an earlier run
        with contextlib.suppress(OSError):
            os.unlink(stale)
    start_thread(watch)
    try:
        yield
    finally:
        is_over.set()


def _folder(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "requests"
