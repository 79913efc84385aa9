"""Process control that Python's standard library lacks."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

IS_LINUX = sys.platform == "linux"

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
DUMP_STACKS = signal.SIGQUIT
# Blocked in fork servers and supervisors, since Slurm signals every process of a step. A rank unblocks them
# once it has its handlers.
HELD_SIGNALS = (*STOP_SIGNALS, *USER_SIGNALS, DUMP_STACKS)

_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 1, 15, 36
_libc = ctypes.CDLL(None)


def _prctl(option: int, argument: Any) -> None:
    if IS_LINUX:
        _libc.prctl(option, argument, 0, 0, 0)


def die_with_parent(parent: int) -> None:
    """Linux ties this to the thread that started us, so that thread has to stay."""
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def set_name(name: str) -> None:
    """What `top` shows."""
    _prctl(_PR_SET_NAME, os.fsencode(name))


def flush_c_streams() -> None:
    _libc.fflush(None)


def send_signal(pid: int, signum: int) -> None:
    """Signal a process, or with a negative id a group, that may be gone already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signum)


def signal_for_ranks(signum: int) -> int:
    """Scripts save on SIGTERM, and few expect a hang-up."""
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
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    return [sys.executable, *flags, "-c", code, *path]
