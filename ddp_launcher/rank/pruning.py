"""Leaving the task of a job that is pruned, on every rank and wherever it is."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.system import process
from ddp_launcher.system.threads import start_thread

_ECHO_S = 1


class JobPruned(SystemExit):
    """As `sys.exit(0)`: it passes `except Exception`, runs `finally` and `atexit`, and prints no traceback."""

    def __init__(self) -> None:
        super().__init__(0)


class Pruning:
    def __init__(self, reporter: Reporter, hang_up: Callable[[], None]) -> None:
        self._reporter, self._hang_up, self._pid = reporter, hang_up, os.getpid()
        self._watcher: threading.Thread | None = None
        self._is_leaving = False
        self.is_requested = self.is_script_running = False

    def install(self) -> None:
        signal.signal(process.PRUNE, self._on_signal)

    def leave(self) -> NoReturn:
        self._note_leaving()
        raise JobPruned

    def explains(self, error: BaseException | None) -> bool:
        """Whether this ends the task only because the job is pruned, as a lost peer's error then does."""
        if isinstance(error, Exception) and not self.is_requested:
            self.is_requested = self._reporter.is_lagging()
        if _is_optunas(error) and not self.is_requested:
            self._reporter.pruned()
            # Wait for our own signal. The others then have theirs too, before they see us gone.
            self._is_leaving, deadline = True, time.monotonic() + _ECHO_S
            while not self.is_requested and time.monotonic() < deadline:
                time.sleep(0.002)
            self.is_requested = True
        if self.is_requested:
            self._note_leaving()
        return self.is_requested

    def watch(self) -> None:
        """A thread, since the main one may be in a collective, where no signal handler runs."""
        self._watcher = self._watcher or start_thread(self._hang_up_when_told)

    def _hang_up_when_told(self) -> None:
        if self._reporter.wait_for_hang_up():
            self._hang_up()

    def _note_leaving(self) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self._reporter.pruned()
        self.watch()

    def _on_signal(self, _signum: int, _frame: object) -> None:
        """It comes again and again, so a bad moment can be let pass."""
        if os.getpid() != self._pid:
            return
        self.is_requested = True
        if self._is_leaving or self._reporter.is_busy or not self.is_script_running:
            return
        # With an exception under way, this may be a `finally` block, which must run to its end.
        if (under_way := sys.exc_info()[1]) is None:
            self.leave()
        if _is_optunas(under_way):
            self._note_leaving()


def _is_optunas(error: BaseException | None) -> bool:
    exceptions = sys.modules.get("optuna.exceptions")
    return exceptions is not None and isinstance(error, exceptions.TrialPruned)
