"""Process control that Python's standard library lacks."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from ddp_launcher.system.private_names import require

IS_LINUX = sys.platform == "linux"

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
# Blocked in fork servers and supervisors, since Slurm signals every process of a step. A rank unblocks them
# once it has its handlers.
HELD_SIGNALS = (*STOP_SIGNALS, *USER_SIGNALS, signal.SIGQUIT)

FORK_SERVER_NAME, SUPERVISOR_NAME = "ddp-forkserver", "ddp-supervisor"

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _prctl(option: int, argument: Any) -> None:
    if IS_LINUX:
        _libc.prctl(option, argument, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """Linux kills us when the thread that started us ends, so the parent has to keep that thread alive."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def resume_at_parents_end() -> None:
    """Get SIGCONT when the parent ends, so that a process that was sent SIGSTOP still cleans up."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def set_name(name: str) -> None:
    """Set the name that `top` shows."""
    _prctl(_PR_SET_NAME, os.fsencode(name))


def set_title(title: str) -> None:
    """Set the command that `ps` shows, by writing over the arguments. Python has its own copy of them."""
    with contextlib.suppress(OSError, ValueError), open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])  # arg_start and arg_end in proc(5)
        if end > start > 0:
            ctypes.memmove(start, os.fsencode(title)[: end - start - 1].ljust(end - start, b"\0"), end - start)


def create_memory_file(name: str) -> int:
    """A descriptor. conda-forge's Pythons lack `os.memfd_create`, since they are built against an old C library."""
    if (fd := int(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    return fd


def flush_c_streams() -> None:
    _libc.fflush(None)


def open_files() -> set[tuple[int, int]]:
    """Each descriptor with its inode, since the number alone may be used again for another file."""
    files = set()
    for fd in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
            files.add((fd, os.fstat(fd).st_ino))
    return files


def send_signal(pid: int, signum: int) -> None:
    """Signal a process, or with a negative id a group, that may be gone already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def ignore_unseen(signum: int) -> None:
    """Ignore a signal while Python's `signal.getsignal` still says SIG_DFL, as libraries expect to find it."""
    signal.signal(signum, signal.SIG_DFL)
    _libc.signal(signum, ctypes.c_void_p(signal.SIG_IGN))


def has_handler(pid: int, signum: int) -> bool:
    """Whether the process catches the signal, or has blocked it to take it later. True where there is no /proc."""
    try:
        with open(f"/proc/{pid}/status", "rb") as status:
            masks = [int(line.split()[1], 16) for line in status if line.startswith((b"SigCgt:", b"SigBlk:"))]
    except OSError:
        return True
    return not masks or any(mask >> (signum - 1) & 1 for mask in masks)


def signal_descendants(pid: int, signum: int, spared: str | None = None) -> int:
    """Signal all descendants except those named `spared`. Returns how many were alive."""
    import psutil  # slow to import, and ranks need this module but not this function

    count = 0
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if child.name() != spared:
                    count += child.status() != psutil.STATUS_ZOMBIE  # first, since the signal may end it at once
                    child.send_signal(signum)
    return count


def resume_if_stopped(pid: int) -> None:
    import psutil

    with contextlib.suppress(psutil.Error, OSError):
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            send_signal(pid, signal.SIGCONT)


def signal_for_ranks(signum: int) -> int:
    """Ranks get SIGTERM in place of SIGHUP, since few scripts save on SIGHUP."""
    return signal.SIGTERM if signum == signal.SIGHUP else signum


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def python_command(module: str, path: Sequence[str]) -> list[str]:
    """A new interpreter with our flags that calls `module.main` with the numbers appended to the command."""
    code = (
        f"import sys; sys.path[:] = sys.argv[1:{len(path) + 1}]; "
        f"from {module} import main; main(*map(int, sys.argv[{len(path) + 1}:]))"
    )
    require("Python", subprocess, "_args_from_interpreter_flags")
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code, *path]
