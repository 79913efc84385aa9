"""A grid's records as one Slurm allocation sees them. The login node has made them, and others have the rest."""

import contextlib
import fcntl
from collections.abc import Container

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.store import records as stored
from ddp_launcher.store.sweep_folder import Entry, SweepFolder


class SubmittedFolder(SweepFolder):
    # After a requeue it is still the same run, so a job that has ended stays as it is.
    final_statuses = ("done", "pruned", "failed", "cancelled")

    def __init__(self, sweep_dir: str, run: int, jobs: Container[int]) -> None:
        self.run, self._jobs = run, jobs
        super().__init__(sweep_dir, resume=True)

    def _open(self) -> None:
        with contextlib.suppress(OSError):  # Slurm's queue shows too that the folder is taken
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._entries = {
            record.job: Entry(path.stem, record, "interrupted" if record.attempts else "waiting")
            for path, record in stored.read_records(self.dir).items()
            if record.run == self.run and record.job in self._jobs
        }

    def enter(self, job: Job) -> Entry:
        if (entry := self._entries.get(job.num)) is None:
            raise LauncherError(f"{job.title} has no record in {self.dir} any more. Submit the sweep again.")
        if entry.record.status == "running":
            entry.record.status = "interrupted"
        return entry
