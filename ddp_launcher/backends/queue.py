"""What the rest of the project may ask about a sweep that was submitted to a scheduler's queue. Only Slurm has one."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddp_launcher.backends.slurm.submission import Submission, files_of, is_cancelled, n_jobs_file, note_file
from ddp_launcher.errors import LauncherError
from ddp_launcher.store import lock
from ddp_launcher.store.record import JobRecord
from ddp_launcher.system.files import write_atomically


class SweepState:
    """What `status` and `report` show of a sweep. Making it calls squeue once at most."""

    def __init__(self, sweep_dir: Path) -> None:
        self._submission, self.problem = _read_submission(sweep_dir), ""
        try:
            self._entries = self._submission.in_queue() if self._submission else []
        except LauncherError as error:
            self._entries, self.problem = [], f"Slurm does not answer, so the sweep may still be queued: {error}\n"
        self.is_live = bool(self._entries) or lock.is_locked(sweep_dir)  # it runs, or waits in the queue

    def describe(self, records: Sequence[JobRecord]) -> str:
        """Lines with the state in the queue, or with the reason why an allocation has died."""
        if self.problem or (submission := self._submission) is None:
            return self.problem
        from ddp_launcher.backends.slurm import follow  # it imports rich, which is slow

        if self.is_live:
            return f"{follow.describe_queue(submission, self._entries)}\n" if self._entries else ""
        if is_cancelled(submission.dir):
            return "The sweep was cancelled.\n"
        return follow.describe_bad_ends(submission, records)


def is_live(sweep_dir: Path) -> bool:
    return SweepState(sweep_dir).is_live


def is_queued(sweep_dir: Path) -> bool:
    submission = _read_submission(sweep_dir)
    return bool(submission and submission.in_queue())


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


@contextlib.contextmanager
def resizing(sweep_dir: Path, n_jobs: int | None) -> Iterator[list[int]]:
    """Saves `n_jobs` for the allocations that start later, and yields the indices of those that run now.

    An error inside the context restores the earlier number.
    """
    file, submission = n_jobs_file(sweep_dir), Submission.read(sweep_dir)
    before = file.read_bytes() if file.exists() else None
    write_atomically(file, json.dumps(n_jobs).encode())  # before squeue, so that no allocation misses both ways
    try:
        yield sorted(entry.index for entry in (submission.in_queue() if submission else []) if entry.state == "RUNNING")
    except BaseException:
        file.unlink() if before is None else write_atomically(file, before)
        raise


def has_leader_ended(sweep_dir: Path, index: int) -> bool:
    return any(note_file(sweep_dir, index, kind).exists() for kind in ("end", "exit"))


def _read_submission(sweep_dir: Path) -> Submission | None:
    """None on a machine that cannot ask Slurm, such as a laptop that the folder was copied to."""
    return Submission.read(sweep_dir) if shutil.which("squeue") else None
