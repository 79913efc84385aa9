"""What the rest of the project may ask about a sweep that was submitted to a scheduler's queue. Only Slurm has one."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.backends.slurm.submission import Submission, files_of
from ddp_launcher.errors import LauncherError
from ddp_launcher.store import lock
from ddp_launcher.store.records import JobRecord


def is_live(sweep_dir: Path) -> bool:
    """Whether the sweep runs, or waits in the queue."""
    return lock.is_locked(sweep_dir) or is_queued(sweep_dir)


def is_queued(sweep_dir: Path) -> bool:
    """False on a machine that cannot ask Slurm, such as a laptop that the folder was copied to."""
    submission = Submission.read(sweep_dir)
    return bool(submission and shutil.which("squeue") and submission.in_queue())


def refuse_if_queued(sweep_dir: str) -> None:
    if is_queued(Path(sweep_dir)):
        raise LauncherError(
            f"{os.path.abspath(sweep_dir)} belongs to a sweep that is still in Slurm's queue. "
            "Wait for it, stop it with `hydra-ddp cancel`, or choose another hydra.sweep.dir."
        )


def forget(sweep_dir: Path) -> None:
    """Removes what an earlier run has left for its allocations."""
    if files_of(sweep_dir).is_dir():
        shutil.rmtree(files_of(sweep_dir))


def cancel(sweep_dir: Path) -> None:
    if submission := Submission.read(sweep_dir):
        submission.cancel()


def describe(sweep_dir: Path, records: Sequence[JobRecord], is_live: bool) -> str:
    """Lines for `hydra-ddp status`: the state in the queue, or why an allocation has died."""
    from ddp_launcher.backends.slurm.follow import describe_submission  # it imports rich, which is slow

    return describe_submission(sweep_dir, records, is_live)
