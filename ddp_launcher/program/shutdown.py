"""A quick exit. It does each step of Python's exit that a program can observe, and skips unloading torch."""

import contextlib
import gc
import io
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ddp_launcher.compat.python import check_support as check_support
from ddp_launcher.compat.python import join_threads, run_atexit
from ddp_launcher.program.own_code import is_library
from ddp_launcher.system.process import flush_c_streams


def exit_code(ending: BaseException | None) -> int:
    if isinstance(ending, SystemExit):
        return ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    return 0 if ending is None else 1


def exit_as_python(
    ending: BaseException | None, last_inherited: str, last_act: Callable[[], None] = lambda: None
) -> NoReturn:
    """`ending` is the exception that nobody caught, and `last_inherited` the last module imported before the script."""
    try:
        # Python's own hook would only print what the failure report holds already.
        if ending and not isinstance(ending, SystemExit):
            sys.last_type, sys.last_value, sys.last_traceback = details = type(ending), ending, ending.__traceback__
            if sys.excepthook is not sys.__excepthook__:
                with contextlib.suppress(BaseException):
                    sys.excepthook(*details)
        join_threads()
        run_atexit()
        _finalize_globals(last_inherited)
        _flush_open_files()  # before the collection, which may close a file before the buffer that writes to it
        gc.collect()
        _flush_open_files()
        last_act()
    finally:
        os._exit(exit_code(ending))


def _finalize_globals(last_inherited: str) -> None:
    """Close what the script left open in its globals, such as an archive that still lacks its index."""
    threading.excepthook = lambda _: None  # daemon threads may fail once their globals are gone
    # Only the modules imported since the fork: touching the fork server's would copy their memory pages.
    imported = itertools.takewhile(last_inherited.__ne__, reversed(sys.modules))
    for name in ["__main__", *imported]:
        module = sys.modules.get(name)
        if module is not None and (name == "__main__" or not is_library(module)):
            namespace = vars(module)
            # Last first, as an object's __del__ may need the imports above it.
            for key in reversed(list(namespace)):
                if not key.startswith("__"):
                    namespace[key] = None


def _flush_open_files() -> None:
    # The fork server's objects are frozen, so in a warm rank this list is short.
    kinds = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    files = [item for item in gc.get_objects() if type(item) in kinds]
    for file in (*files, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            file.flush()  # type: ignore[union-attr]
    flush_c_streams()
