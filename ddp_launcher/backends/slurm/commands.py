"""Slurm's commands. None needs accounting, which many clusters lack."""

import os
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_launcher.errors import LauncherError

_FIELDS = ("ArrayTaskID", "State", "Reason", "PreemptTime", "Command")


class SlurmError(LauncherError):
    pass


@dataclass(frozen=True)
class QueueEntry:
    index: int  # in its job array; 0 without one
    state: str
    reason: str | None
    is_preempted: bool
    script: str  # the path that sbatch was given


def call(*command: str, environ: Mapping[str, str] = os.environ) -> str:
    # A user's own defaults for these commands, such as a partition, would hide the job from them.
    environ = {name: text for name, text in environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        done = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, errors="surrogateescape"
        )
    except FileNotFoundError:
        raise SlurmError(f"{command[0]} was not found. Run this on a login node of the Slurm cluster.") from None
    if done.returncode:
        raise SlurmError(done.stderr.strip() or f"{command[0]} exited with code {done.returncode}")
    return done.stdout


def look_up(job_id: str) -> list[QueueEntry]:
    """The job's allocations that wait, run or are being cleaned up."""
    columns = ",".join(f"{name}:|" for name in _FIELDS)
    try:
        lines = call("squeue", "--noheader", "--array", f"--jobs={job_id}", f"--Format={columns}")
    except SlurmError as error:
        if "Invalid job id" in str(error):  # Slurm forgets a job some minutes after its end
            return []
        raise
    return [_read_entry(row) for row in lines.split("|\n")[:-1]]


def _read_entry(row: str) -> QueueEntry:
    index, state, reason, preempted_at, script = (cell.strip() for cell in row.split("|", len(_FIELDS) - 1))
    number = int(index) if index.isdecimal() else 0
    return QueueEntry(number, state, None if reason == "None" else reason, preempted_at[:1].isdigit(), script)
