"""Telling the coordinator which files this rank writes and reads, so that it can find jobs that share one.

Python's audit events show every `open`, whichever library calls it. See coordinator/shared_files.py for the rules.
"""

import atexit
import contextlib
import fcntl
import hashlib
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from ddp_launcher.compat.torch.checkpoints import entry_checksums, holds_optimizer_state
from ddp_launcher.compat.torch.file_hooks import watch_native_io
from ddp_launcher.protocol.files import FileUse, FileUsed
from ddp_launcher.protocol.node import Stamp
from ddp_launcher.system.extras import Extra, ExtraOff
from ddp_launcher.system.process import IS_LINUX

# Code, the kernel's files, Hydra's saved config, and the folders of trackers that keep their runs apart by themselves.
_IGNORED = re.compile(
    r"^/(proc|sys)/|/((site|dist)-packages|__pycache__|\.hydra|wandb|ml(runs|artifacts))/|\.py$"
    # huggingface_hub 0.x writes a branch's commit into its cache at each download, in place and without a lock.
    r"|/(models|datasets|spaces)--[^/]+/refs/"
    r"|/[0-9a-f]{32}/(metadata\.json|output\.pkl)$"  # a call that `joblib.Memory` has stored
)
_LOCK_NAME = re.compile(r"[/._-](lock|lck)$", re.IGNORECASE)
_CACHE_NAME = re.compile(r"cache|(^|/)\.(?!\./)", re.IGNORECASE)  # libraries keep their state in hidden folders
# Each names a library's own folder. Inductor sets its variable itself, if the user has not.
_CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "MPLCONFIGDIR",
)
# Lightning's loggers take the next free number, and jobs that start together take the same one.
_RUN_FOLDER = re.compile(r".*/version_\d+(?=/)")
_EXIT = "ddp_launcher.exit"  # an event of our own
# A data set may have millions of files. Beyond the first number, only those written during this job are reported.
_MOST_OLD_FILES, _MOST_FILES = 1000, 10_000
# The largest files that are hashed whole, at about 1 GB/s. Other jobs seldom write into a job's own folder.
_MOST_BYTES, _MOST_BYTES_IN_JOB_FOLDER = 128 << 20, 1 << 20
_SAMPLES, _PIECE_BYTES = 64, 1 << 14


class FileWatch:
    def __init__(self, stamp: Stamp, job_folder: str, send: Callable[[FileUsed | ExtraOff], None]) -> None:
        self._send, self._started_at, self._pid = send, stamp.started_at, os.getpid()
        self._job_folder = os.path.join(os.path.realpath(job_folder), "")
        self._overwritten: set[str] = set()
        self._reported: dict[str, int | None] = {}  # by path: the time of change at which we last reported a read
        self._locks: dict[int, tuple[int, str]] = {}  # each locked descriptor's inode and path
        self._lock_files: set[str] = set()  # for locks that consist in a file's existence
        self._busy_threads: set[int] = set()  # in which the hook is running, and must not hear its own calls
        record = _stat(stamp.record_file)
        self._shared_device = record.st_dev if record else None  # the leader has written the record
        self._handlers: dict[str, Callable[..., None]] = {
            "open": self._on_open,
            "os.rename": self._on_rename,
            "os.remove": self._on_remove,
            "fcntl.flock": self._on_lock,
            "fcntl.lockf": self._on_lock,
            _EXIT: self._on_exit,
        }

    def install(self) -> None:
        handlers, on_event = self._handlers, self.on_event

        def hook(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls it very often, so it stays this short
            if event in handlers:
                on_event(event, arguments)

        sys.addaudithook(hook)
        watch_native_io(lambda path, flags: on_event("open", (path, None, flags)))
        atexit.register(self.leave)

    def leave(self) -> None:
        """Closing a file has no audit event, so what the rank has last written is still unknown."""
        for path in list(self._overwritten):
            self.on_event(_EXIT, (path,))

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        thread = threading.get_ident()
        if event in self._handlers and thread not in self._busy_threads and os.getpid() == self._pid:
            self._busy_threads.add(thread)
            try:
                with contextlib.suppress(OSError, TypeError, ValueError):  # the user's call reports a bad path itself
                    self._handlers[event](*arguments)
            except Exception as error:  # it would be raised from the user's call
                self._handlers.clear()
                self._send(ExtraOff.after(Extra.FILE_CHECKS, error))
            finally:
                self._busy_threads.discard(thread)

    def _on_open(self, name: Any, _mode: object, flags: int) -> None:
        if isinstance(name, int) or flags & os.O_APPEND or _IGNORED.search(path := absolute_path(name)):
            return
        found = _stat(path)
        if found and not stat.S_ISREG(found.st_mode):
            return
        if _LOCK_NAME.search(path):
            if flags & os.O_EXCL and not found:
                self._lock_files.add(path)
        elif flags & os.O_TRUNC or (flags & os.O_EXCL and not found):
            self._report(FileUse.WRITE, path, compares=bool(found))
        elif found and flags & os.O_ACCMODE == os.O_RDONLY and self._reported.get(path) != found.st_ctime_ns:
            is_new = found.st_ctime >= self._started_at  # tar and `copy2` give a new file an old `st_mtime`
            if is_new or len(self._reported) < _MOST_OLD_FILES:
                self._report(FileUse.READ, path, compares=is_new, changed_at=found.st_ctime_ns)

    def _on_rename(self, old_name: Any, new_name: Any, old_dir_fd: int, new_dir_fd: int) -> None:
        old, new = absolute_path(old_name, old_dir_fd), absolute_path(new_name, new_dir_fd)
        if _IGNORED.search(new):
            return
        if os.path.isfile(old):
            self._report(FileUse.CACHE if _CACHE_NAME.search(os.path.relpath(new)) else FileUse.WRITE, new, source=old)
        moved = [path for path in list(self._reported) if path.startswith(old + "/")] if os.path.isdir(old) else [old]
        for path in moved:
            self._on_remove(path, -1)

    def _on_remove(self, name: Any, dir_fd: int) -> None:
        self._lock_files.discard(path := absolute_path(name, dir_fd))
        if path in self._reported:
            self._report(FileUse.REMOVE, path)
            self._reported.pop(path, None)

    def _on_lock(self, fd: int, operation: int, *_: object) -> None:
        if operation & fcntl.LOCK_EX:
            path = absolute_path("", fd) if IS_LINUX else ""  # elsewhere, all such locks count as one
            self._locks[fd] = os.fstat(fd).st_ino, path
            if path in self._reported:
                self._report(FileUse.CACHE, path)
        else:
            self._locks.pop(fd, None)

    def _on_exit(self, path: str) -> None:
        if path in self._reported:  # and so it has not been removed
            self._report(FileUse.LEAVE, path, compares=True)

    def _held_locks(self) -> frozenset[str]:
        """Closing a descriptor releases its lock too, and has no audit event."""
        held = [path for fd, (inode, path) in list(self._locks.items()) if (now := _stat(fd)) and now.st_ino == inode]
        return frozenset([*held, *self._lock_files])

    def _report(
        self, use: FileUse, path: str, *, compares: bool = False, source: str = "", changed_at: int | None = None
    ) -> None:
        """`compares` asks for a digest of what the file holds now. `source` is about to be renamed to `path`."""
        if path not in self._reported and len(self._reported) >= _MOST_FILES:
            return
        self._reported[path] = changed_at
        real, locks = os.path.realpath(path), self._held_locks()
        is_on_shared_disk = os.stat(os.path.dirname(real)).st_dev == self._shared_device
        # We must not open a file that the rank has locked: closing any descriptor of it releases a `lockf` lock.
        if use is FileUse.CACHE or real in locks or _is_in_library_cache(real):
            self._send(FileUsed(FileUse.CACHE, real, is_on_shared_disk))
            return
        if use is FileUse.WRITE and (run_folder := _RUN_FOLDER.match(real)):
            self._send(FileUsed(use, run_folder[0], is_on_shared_disk, locks=locks))
        if use is FileUse.WRITE and compares:
            self._overwritten.add(path)
        is_in_job_folder = real.startswith(self._job_folder)
        most_bytes = _MOST_BYTES_IN_JOB_FOLDER if is_in_job_folder else _MOST_BYTES
        old_digest = _digest(real, most_bytes) if compares else None
        new_digest = (_digest(source, most_bytes) or _sample(source)) if source else None
        is_checkpoint = use is FileUse.READ and holds_optimizer_state(real)
        self._send(
            FileUsed(use, real, is_on_shared_disk, is_in_job_folder, old_digest, new_digest, locks, is_checkpoint)
        )


def absolute_path(name: Any, dir_fd: int = -1) -> str:
    folder = os.readlink(f"/proc/self/fd/{dir_fd}") if dir_fd >= 0 else ""
    return os.path.abspath(os.path.join(folder, os.fsdecode(name)))


def _stat(file: str | int) -> os.stat_result | None:
    try:
        return os.stat(file)
    except OSError:
        return None


def _is_in_library_cache(path: str) -> bool:
    """A folder that holds the working directory is not the library's alone."""
    folders = [os.path.realpath(folder) + "/" for name in _CACHE_VARIABLES if (folder := os.environ.get(name))]
    return any(path.startswith(folder) and not f"{os.getcwd()}/".startswith(folder) for folder in folders)


def _digest(path: str, most_bytes: int) -> str | None:
    """Of the whole content, or None if that would take long."""
    if checksums := entry_checksums(path):
        return hashlib.sha256(repr(checksums).encode()).hexdigest()
    with contextlib.suppress(OSError):  # a file may be writable and not readable
        if (size := os.path.getsize(path)) <= most_bytes:
            return _hash_pieces(path, range(0, size, _PIECE_BYTES))
    return None


def _sample(path: str) -> str:
    """A large file's size, and a digest of pieces from its start to its end."""
    size = os.path.getsize(path)
    return f"{size} {_hash_pieces(path, [*range(0, size, size // _SAMPLES + 1), max(0, size - _PIECE_BYTES)])}"


def _hash_pieces(path: str, starts: Iterable[int]) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        for start in starts:
            digest.update(os.pread(file.fileno(), _PIECE_BYTES, start))
    return digest.hexdigest()
