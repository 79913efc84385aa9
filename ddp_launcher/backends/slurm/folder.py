"""The records of one allocation's part of a grid. The login node has created them."""

import contextlib
import fcntl
from collections.abc import Container, Iterator

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus, StopReason, next_status
from ddp_launcher.store import records as stored
from ddp_launcher.store.history import Entry
from ddp_launcher.store.sweep_folder import SweepFolder


class SubmittedFolder(SweepFolder):
    def __init__(self, sweep_dir: str, run: int, jobs: Container[int]) -> None:
        self.run, self._jobs = run, jobs
        super().__init__(sweep_dir, resume=True, is_requeued=True)

    def _open(self) -> Iterator[Entry]:
        with contextlib.suppress(OSError):  # without the lock, Slurm's queue still shows that the folder is in use
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._entries = {
            record.job: Entry(path.stem, record)
            for path, record in stored.read_records(self.dir).items()
            if record.run == self.run and record.job in self._jobs
        }
        return iter(())

    def enter(self, job: Job) -> Entry:
        if (entry := self._entries.get(job.num)) is None:
            raise LauncherError(f"{job.title} has no record in {self.dir} any more. Submit the sweep again.")
        if entry.record.status is JobStatus.RUNNING:  # the allocation was killed before it was requeued
            entry.record.status = next_status(entry.record.status, StopReason.INTERRUPT)
        return entry
