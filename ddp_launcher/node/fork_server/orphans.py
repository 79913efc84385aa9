"""Cleaning up after a supervisor that was killed. Its ranks' children then become the fork server's."""

import contextlib
import time

import psutil

from ddp_launcher.system.process import FORK_SERVER_NAME, SUPERVISOR_NAME

_MOST_S = 5  # no job can start meanwhile


def kill_orphans(supervisor: int, spared: list[psutil.Process]) -> None:
    """Each one's children come to us in turn, so look again until two looks in a row find none."""
    deadline, empty_looks = time.monotonic() + _MOST_S, 0
    while empty_looks < 2 and time.monotonic() < deadline:
        empty_looks += 1
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                # A new supervisor still has our name.
                is_supervisor = child.name() in (SUPERVISOR_NAME, FORK_SERVER_NAME)
                if child.pid == supervisor or not (is_supervisor or child in spared):
                    empty_looks = 0
                    child.kill()
        time.sleep(0.01)
