"""Ending with the engine that started us. `qdel` kills Open MPI's daemons, and leaves their tasks running."""

import contextlib
import os
import signal
import time

import psutil

from ddp_launcher.backends.peers.engines import Task
from ddp_launcher.system.threads import start_thread


def end_with_engine(task: Task) -> None:
    """Send this process SIGTERM when the engine's process is gone."""
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if task.rank_variable in parent.environ():  # a wrapper script between the engine and us
                continue
        start_thread(_watch, parent)
        return


def _watch(engine: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        while engine.is_running() and engine.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)
