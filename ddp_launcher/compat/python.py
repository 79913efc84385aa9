"""The private names of Python's standard library that we need."""

import atexit
import threading

from ddp_launcher.system.private_names import require


def check_support() -> None:
    require("Python", threading, "_shutdown")
    require("Python", atexit, "_run_exitfuncs")


def join_threads() -> None:
    """The first step of the interpreter's exit. Daemon threads are not joined."""
    threading._shutdown()  # type: ignore[attr-defined]


def run_atexit() -> None:
    atexit._run_exitfuncs()
