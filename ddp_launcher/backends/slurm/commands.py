"""Slurm's commands. None needs accounting, which many clusters lack."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_launcher.errors import LauncherError

_FIELDS = ("ArrayTaskID", "State", "Reason", "PreemptTime")


class SlurmError(LauncherError):
    pass


@dataclass(frozen=True)
class QueueEntry:
    index: int  # in its job array; 0 without one
    state: str
    reason: str | None
    is_preempted: bool


def call(*command: str, environ: Mapping[str, str] = os.environ) -> str:
    try:
        done = subprocess.run(command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} was not found. Run this on a login node of the Slurm cluster.") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with code {done.returncode}")
    return done.stdout


def look_up(job_id: str) -> list[QueueEntry]:
    """The job's allocations that wait, run or are being cleaned up."""
    # A user's own defaults, such as a partition, would hide the job.
    environ = {name: text for name, text in os.environ.items() if not name.startswith("SQUEUE_")}
    columns = ",".join(f"{name}:|" for name in _FIELDS)
    try:
        lines = call("squeue", "--noheader", "--array", f"--jobs={job_id}", f"--Format={columns}", environ=environ)
    except SlurmError as error:
        if "Invalid job id" in str(error):  # Slurm forgets a job some minutes after its end
            return []
        raise
    rows = ([cell.strip() for cell in line.split("|")] for line in lines.splitlines())
    return [
        QueueEntry(int(index) if index.isdecimal() else 0, state, None if why == "None" else why, when[:1].isdigit())
        for index, state, why, when, *_ in rows
    ]
