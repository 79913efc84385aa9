"""Keeping the files that jobs write on Ray's nodes, which may share no disk with the driver, and may go away."""

import contextlib
import os
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.agent import FilePiece, LogPiece
from ddp_launcher.protocol.node import METRICS_FILE
from ddp_launcher.system.threads import start_thread

WORKING_DIRS = "working_dir"  # in the sweep's folder
_LOGS = ("*.log", "console/*.log")
_NOT_THE_JOBS = (".ddp", METRICS_FILE, "failure.txt")
_SEND_EVERY_S = 1
_PIECE_BYTES = 1 << 20


def refuse_temporary(sweep_dir: Path) -> None:
    if "working_dir_files" in sweep_dir.parts:  # where Ray unpacks a working_dir
        raise LauncherError(
            f"hydra.sweep.dir={sweep_dir} is in Ray's copy of working_dir, which Ray deletes with all results. "
            "Give hydra.sweep.dir an absolute path."
        )


def lasting_copy(rays_copy: Path, sweep_dir: Path) -> Path:
    """Ray deletes its copy of working_dir, with whatever ranks have written there. It names it by its content."""
    target = sweep_dir / WORKING_DIRS / rays_copy.name
    if not target.exists():
        target.parent.mkdir(0o700, parents=True, exist_ok=True)  # Ray's copy has lost the files' permissions
        unfinished = shutil.copytree(rays_copy, f"{target}.{secrets.token_hex(4)}.tmp", symlinks=True)
        (target.parent / ".gitignore").write_text("*\n")  # or `working_dir: .` would upload these copies next time
        with contextlib.suppress(OSError):  # another node may have been faster
            os.rename(unfinished, target)
        shutil.rmtree(unfinished, ignore_errors=True)
    return target


def save_log(piece: LogPiece) -> None:
    piece.path.parent.mkdir(parents=True, exist_ok=True)
    with piece.path.open("ab") as file:
        file.write(piece.data)


def save_file(piece: FilePiece, node: str) -> None:
    """The file gets its name only when it is whole, since several nodes may send a file of that name."""
    piece.path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = piece.path.with_name(f".{piece.path.name}.{node}.tmp")
    with unfinished.open("ab" if piece.offset else "wb") as file:
        unfinished.chmod(unfinished.stat().st_mode & (piece.mode | 0o600))
        if file.tell() != piece.offset:
            raise OSError(f"a part of {piece.path} is missing")
        file.write(piece.data)
    if not piece.data:
        os.replace(unfinished, piece.path)


class FileSender:
    """On a node that does not see the driver's sweep folder. Logs are sent as they grow, and all else at the end."""

    def __init__(self, send: Callable[[LogPiece | FilePiece], None]) -> None:
        self._send = send
        self._folders: dict[object, Path] = {}  # of the attempts that have started
        self._sent_bytes: dict[Path, int] = {}  # of each log
        self._lock, self._sending_files = threading.Lock(), threading.Lock()
        start_thread(self._keep_sending_logs)

    def start(self, attempt: object, folder: Path, *, is_new_job: bool) -> None:
        with self._lock:
            if folder not in self._folders.values():
                if is_new_job and folder.exists() and not (folder / ".ddp").exists():
                    # The driver has moved only its own copy of an earlier job aside.
                    folder.rename(f"{folder}.earlier-{secrets.token_hex(4)}")
                self._sent_bytes = {path: size for path, size in self._sent_bytes.items() if folder not in path.parents}
                self._sent_bytes.update({path: path.stat().st_size for path in _logs_in(folder)})
            self._folders[attempt] = folder

    def finish(self, attempt: object) -> None:
        """Takes as long as the job's files need."""
        with self._lock:
            if (folder := self._folders.pop(attempt, None)) is None:
                return
            self._send_logs(folder)
        logs = _logs_in(folder)
        with self._sending_files:
            for path in folder.rglob("*"):
                if path.is_file() and path not in logs and path.relative_to(folder).parts[0] not in _NOT_THE_JOBS:
                    self._send_file(path)

    def _send_file(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
            mode = path.stat().st_mode
            while data := file.read(_PIECE_BYTES):
                self._send(FilePiece(path, file.tell() - len(data), data, mode))
            self._send(FilePiece(path, file.tell(), b"", mode))

    def _keep_sending_logs(self) -> None:
        while True:
            time.sleep(_SEND_EVERY_S)
            with self._lock:
                for folder in self._folders.values():
                    self._send_logs(folder)

    def _send_logs(self, folder: Path) -> None:
        for path in _logs_in(folder):
            with contextlib.suppress(OSError), path.open("rb") as file:
                sent = self._sent_bytes.get(path, 0)
                file.seek(sent if sent <= path.stat().st_size else 0)  # the job may have begun the log anew
                if data := file.read():
                    self._send(LogPiece(path, data))
                self._sent_bytes[path] = file.tell()


def _logs_in(folder: Path) -> list[Path]:
    return [path for pattern in _LOGS for path in folder.glob(pattern) if path.is_file()]
