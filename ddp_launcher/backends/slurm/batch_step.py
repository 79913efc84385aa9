"""An allocation's batch step: it starts the launchers, warns them of the time limit, and requeues the allocation."""

import os
import pickle
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from ddp_launcher.backends.base import SweepEnd
from ddp_launcher.backends.slurm import commands
from ddp_launcher.backends.slurm.allocation import SlurmAllocation
from ddp_launcher.backends.slurm.request import srun_command
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.store import requests

T = TypeVar("T")

_TRIES = 8


def run_batch_step(allocation: SlurmAllocation) -> int:
    # Without the leader's own account, as when it is killed, we have to assume that work is left.
    end = SweepEnd(None, has_work_left=True)

    def on_signal(signum: int, _frame: object) -> None:
        """Slurm sends SIGTERM to the launchers too, so this process only waits for them."""
        nonlocal end
        if signum == signal.SIGUSR2:
            end = SweepEnd(StopReason.ALLOCATION_END, has_work_left=True)
            requests.send(allocation.sweep_dir, requests.WarnOfTimeLimit(allocation.index))

    if allocation.is_cancelled():  # and requeued afterwards
        return 128 + signal.SIGTERM
    requests.withdraw(allocation.sweep_dir, requests.WarnOfTimeLimit(allocation.index))
    for kind in ("end", "error", "exit"):  # these are from before a requeue
        allocation.note_file(kind).unlink(missing_ok=True)
    for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(signum, on_signal)
    task = [sys.executable, "-m", "ddp_launcher.cli.allocation", "task", str(allocation.sweep_dir)]
    # srun's code does not say why the sweep has ended. It is 1 if any rank was ever killed for memory.
    code = subprocess.call([*srun_command(allocation.sweep.settings), *task])
    code = code if code >= 0 else 128 - code
    if allocation.note_file("end").exists():
        end = pickle.loads(allocation.note_file("end").read_bytes())
    if end.stop_reason is StopReason.ALLOCATION_END and not end.has_work_left:  # the warning came too late to matter
        code = int(end.has_failed)
    if code == 1 and end == SweepEnd(None, has_work_left=False) and not allocation.note_file("error").exists():
        code = 0  # the rank that was killed for memory was retried, or its failure is ignored
    is_cancelled = end.stop_reason is StopReason.CANCEL or allocation.is_cancelled()
    if is_cancelled or not end.has_work_left or not _requeue_if_due(allocation, end.stop_reason):
        allocation.write_note("exit", str(code).encode())
    return code


def _requeue_if_due(allocation: SlurmAllocation, stop_reason: StopReason | None) -> bool:
    """Returns whether the allocation may start again."""
    job_id, most = os.environ["SLURM_JOB_ID"], allocation.sweep.settings.max_num_timeout
    entry = next((entry for entry in _with_retries(commands.look_up, job_id) if entry.index == allocation.index), None)
    if entry is None or entry.state != "RUNNING":  # Slurm, the user or a framework has ended or requeued it already
        return True
    if entry.is_preempted:
        print("Requeueing the allocation, which is pre-empted.", flush=True)
    elif stop_reason is not StopReason.ALLOCATION_END:
        return False
    else:
        # SLURM_RESTART_COUNT would count pre-emptions and lost nodes too.
        counter = allocation.note_file("timeouts")
        timeouts = 1 + (int(counter.read_text()) if counter.exists() else 0)
        if timeouts > most:
            print(
                f"The sweep is not finished, and hydra.launcher.max_num_timeout={most} allows no further requeue. "
                f"To go on: hydra-ddp resume {shlex.quote(str(allocation.sweep_dir))}"
            )
            return False
        allocation.write_note("timeouts", str(timeouts).encode())
        print(f"Requeueing the allocation after time limit {timeouts} of up to {most}.", flush=True)
    # The last task of an array has the array's own id, which would name all its tasks.
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    _with_retries(commands.call, "scontrol", "requeue", f"{array}_{allocation.index}" if array else job_id)
    return True


def _with_retries(ask: Callable[..., T], *words: str) -> T:
    """A busy controller times out now and then."""
    for _ in range(_TRIES - 1):
        try:
            return ask(*words)
        except commands.SlurmError as error:
            print(f"Trying again: {error}", flush=True)
            time.sleep(2)
    return ask(*words)
