"""An allocation's batch step: it starts the launchers, warns them of the time limit, and requeues the allocation."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from ddp_launcher.backends.slurm import commands, submission
from ddp_launcher.backends.slurm.allocation import SlurmAllocation
from ddp_launcher.backends.slurm.request import srun_command
from ddp_launcher.store import requests

T = TypeVar("T")

_TRIES = 8
_STOPPED = (128 + signal.SIGTERM, 128 + signal.SIGKILL, -signal.SIGTERM, -signal.SIGKILL)


def run_batch_step(allocation: SlurmAllocation) -> int:
    signals: set[int] = set()

    def on_signal(signum: int, _frame: object) -> None:
        """Slurm sends SIGTERM to the launchers too, so this process only waits for them."""
        signals.add(signum)
        if signum == signal.SIGUSR2:
            requests.send(allocation.sweep_dir, allocation.time_limit_request)

    requests.withdraw(allocation.sweep_dir, allocation.time_limit_request)
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(signum, on_signal)
    task = [sys.executable, "-m", "ddp_launcher.cli.allocation", "task", str(allocation.sweep_dir)]
    code = subprocess.call([*srun_command(allocation.sweep.settings), *task])
    is_cut_short = code in _STOPPED or signal.SIGTERM in signals
    if is_cut_short and not submission.is_cancelled(allocation.sweep_dir) and _comes_back(allocation, signals):
        return code
    submission.note_exit(allocation.sweep_dir, allocation.index, code if code >= 0 else 128 - code)
    return code


def _with_retries(ask: Callable[..., T], *words: str) -> T:
    """A busy controller times out now and then."""
    for _ in range(_TRIES - 1):
        try:
            return ask(*words)
        except commands.SlurmError as error:
            print(f"Trying again: {error}", flush=True)
            time.sleep(2)
    return ask(*words)


def _comes_back(allocation: SlurmAllocation, signals: set[int]) -> bool:
    """True also where only Slurm can tell, later."""
    job_id, most = os.environ["SLURM_JOB_ID"], allocation.sweep.settings.max_num_timeout
    entry = next((entry for entry in _with_retries(commands.look_up, job_id) if entry.index == allocation.index), None)
    if entry is None or entry.state != "RUNNING":  # somebody has ended or requeued it: Slurm, the user or a framework
        return True
    if not (signal.SIGUSR2 in signals or entry.is_preempted):
        return False
    if allocation.restarts >= most:
        print(
            f"The sweep is not finished, and hydra.launcher.max_num_timeout={most} allows no further requeue. "
            f"To go on, submit it with hydra.sweep.dir={allocation.sweep_dir} and hydra.launcher.resume=true."
        )
        return False
    print(f"Requeueing the allocation: time {allocation.restarts + 1} of up to {most}.", flush=True)
    # The last task of an array has the array's own id, which would name all its tasks.
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    _with_retries(commands.call, "scontrol", "requeue", f"{array}_{allocation.index}" if array else job_id)
    return True
