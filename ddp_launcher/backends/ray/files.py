"""Bringing jobs' logs and `.hydra` folders to the driver, from a node that does not share its disk."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.protocol.agent import FilePiece
from ddp_launcher.system.threads import start_thread

_PATTERNS = ("*.log", "console/*.log", ".hydra/*.yaml")
_SEND_EVERY_S = 1
_PIECE = 1 << 20


def save_piece(piece: FilePiece) -> None:
    """In the driver. A log is appended to, since an earlier attempt may have written it on another node."""
    with contextlib.suppress(OSError):  # the record's own write reports a full disk
        piece.path.parent.mkdir(parents=True, exist_ok=True)
        with piece.path.open("ab" if piece.path.suffix == ".log" else "wb") as file:
            file.write(piece.data)


class FileSender:
    def __init__(self, send: Callable[[FilePiece], None]) -> None:
        self._send = send
        self._folders: dict[object, Path] = {}  # by attempt
        self._seen: dict[Path, tuple[int, int]] = {}  # each file's size and time of change
        self._lock = threading.Lock()
        start_thread(self._keep_sending)

    def watch(self, attempt: object, folder: str) -> None:
        with self._lock:
            if Path(folder) not in self._folders.values():
                self._catch_up(Path(folder), lambda _: None)  # what is there already is an earlier attempt's
            self._folders[attempt] = Path(folder)

    def finish(self, attempt: object) -> None:
        with self._lock:
            self._catch_up(self._folders.pop(attempt), self._send)

    def _keep_sending(self) -> None:
        while True:
            time.sleep(_SEND_EVERY_S)
            with self._lock:
                for folder in self._folders.values():
                    self._catch_up(folder, self._send)

    def _catch_up(self, folder: Path, send: Callable[[FilePiece], None]) -> None:
        for path in (path for pattern in _PATTERNS for path in folder.glob(pattern)):
            with contextlib.suppress(OSError), path.open("rb") as file:
                (size, changed), status = self._seen.get(path, (0, -1)), path.stat()
                if (size, changed) == (status.st_size, status.st_mtime_ns):
                    continue
                file.seek(size if path.suffix == ".log" and size <= status.st_size else 0)
                send(FilePiece(path, file.read(_PIECE if path.suffix == ".log" else -1)))
                while file.tell() < status.st_size and (data := file.read(_PIECE)):
                    send(FilePiece(path, data))
                self._seen[path] = file.tell(), status.st_mtime_ns
