"""Ending a launcher whose ranks have run the whole script.

The launcher has run that script only up to Hydra's entry. Its `finally` blocks, `with` blocks and exit handlers would
now save a state in which nothing was trained, perhaps over the ranks' results. So the launcher leaves without them.
"""

import atexit
import contextlib
import os
import sys
import traceback
from typing import NoReturn

import psutil
from hydra.errors import CompactHydraException

from ddp_launcher.compat import python
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.program import shutdown

# These modules' exit handlers still run, since they only flush logs, and remove temporary folders and semaphores.
_HOUSEKEEPING = ("logging", "weakref", "multiprocessing", "coverage")


class _AnyHandlerOfTheScript:
    """atexit cannot list its handlers, but `unregister` removes each one that compares equal to its argument."""

    def __eq__(self, handler: object) -> bool:
        return str(getattr(handler, "__module__", "")).partition(".")[0] not in _HOUSEKEEPING


class ScriptExit:
    def __init__(self) -> None:
        """Drops the script's exit handlers, so call it when the script enters Hydra. Later handlers still run."""
        atexit.unregister(_AnyHandlerOfTheScript())  # type: ignore[arg-type]
        self._children = psutil.Process().children()

    def leave(self, error: BaseException | None) -> NoReturn:
        try:
            if isinstance(error, SystemExit):
                if not isinstance(error.code, int | None):
                    print(error.code, file=sys.stderr)
            elif isinstance(error, CompactHydraException) and not hydra_state.lets_errors_through():
                print(error, file=sys.stderr)  # as Hydra would
            elif error:
                traceback.print_exception(error)
            for child in self._children:  # the rest of the script, which we skip, might have ended these processes
                with contextlib.suppress(psutil.Error):
                    child.terminate()
            python.run_atexit()
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(shutdown.exit_code(error))
