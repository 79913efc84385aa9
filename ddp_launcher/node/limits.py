"""How many ranks this machine's limits on open files and processes allow at once."""

import contextlib
import os
import resource
import sys
from collections.abc import Iterator

import psutil

_AMPLE = 65536  # no sweep comes near a limit above this

# The most that a rank costs. That is in a job of one rank, where it has a worker and a supervisor to itself.
_FILES_PER_RANK = 4  # two sockets that hold the port, and a pair for the supervisor
_THREADS_PER_RANK = 9  # the worker's, the supervisor's and the rank's main thread: Linux counts each as a process
_THREADS_FOR_TORCH = 8  # its store, its process group and autograd
# Kept free for the launcher's own work, and for fork servers.
_SPARE_FILES, _SPARE_THREADS = 48, 16


@contextlib.contextmanager
def raised_limits() -> Iterator[None]:
    """A soft limit is only a default, which a program that needs more is meant to raise."""
    with contextlib.ExitStack() as undo:
        for kind in (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC):
            soft, hard = resource.getrlimit(kind)
            if 0 <= soft < _AMPLE:
                with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
                    resource.setrlimit(kind, (min(hard, _AMPLE) if hard >= 0 else _AMPLE, hard))
                    undo.callback(resource.setrlimit, kind, (soft, hard))
        yield


def tightest_limit(cores: int) -> tuple[int, str]:
    """The most ranks that can run at once, and the limit that decides it, as a user would set it."""
    limits = [(sys.maxsize, "")]
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= files < _AMPLE:
        free = files - psutil.Process().num_fds() - _SPARE_FILES
        limits.append((free // _FILES_PER_RANK, f"open files (ulimit -n {files})"))
    processes, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if 0 <= processes < _AMPLE and os.getuid() != 0:  # root is exempt
        free = processes - _count_own_threads() - _SPARE_THREADS - cores  # ranks share the cores among their threads
        each = _THREADS_PER_RANK + _THREADS_FOR_TORCH * ("torch" in sys.modules)
        limits.append((free // each, f"processes (ulimit -u {processes})"))
    return min(limits)


def _count_own_threads() -> int:
    processes = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
    return sum(info["num_threads"] or 1 for info in processes if info["uids"] and info["uids"].real == os.getuid())
