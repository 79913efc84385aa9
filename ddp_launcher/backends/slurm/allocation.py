"""What the login node leaves for its allocations, and one allocation's view of that."""

import contextlib
import fcntl
import json
import logging
import os
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from ddp_launcher.backends.base import SweepEnd
from ddp_launcher.backends.slurm import submission
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.matching import Configs
from ddp_launcher.history.plan import Planned, Planner, new_record
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import StopReason, next_status
from ddp_launcher.program.snapshot import Snapshot
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.code import CodeVersion, Manifest, SweepCode
from ddp_launcher.store.record import TrialInfo
from ddp_launcher.store.records import read_stored
from ddp_launcher.system.files import read_latest, write_atomically

log = logging.getLogger(__name__)

_SAVING_SHARE = 0.8  # of the time from Slurm's warning to its limit; the rest is for ending and requeueing


@dataclass(frozen=True)
class SubmittedJob:
    overrides: list[str]
    record_id: str
    folder: str
    moves_aside: list[str]  # for these two, see `Planned` and `Job`
    doubted_files: dict[str, str]


@dataclass(frozen=True)
class SubmittedSweep:
    settings: SlurmSettings
    configs: Snapshot
    code: CodeVersion
    manifest: Manifest
    restart: dict[str, str]  # a `Restart`, as variables
    run: int  # see `JobRecord.run`
    submitted_at: datetime
    grid: list[dict[int, SubmittedJob]] | None  # for each allocation, its jobs by number; None for a search

    def save(self, sweep_dir: Path) -> None:
        write_atomically(submission.files_of(sweep_dir) / "sweep.pkl", pickle.dumps(self))


class SlurmAllocation:
    """The allocation that this process runs in. `backends.base.Allocation` explains what a launcher uses of it."""

    def __init__(self, sweep_dir: Path, index: int = 0) -> None:
        """`index` is its place in the job array."""
        self.sweep_dir, self.index = sweep_dir, index
        self.sweep: SubmittedSweep = pickle.loads((submission.files_of(sweep_dir) / "sweep.pkl").read_bytes())
        self._grid = self.sweep.grid[self.index] if self.sweep.grid else {}
        self.jobs = {num: job.overrides for num, job in self._grid.items()} or None
        self.shell_setup, self.submitted_at = self.sweep.settings.setup, self.sweep.submitted_at
        self.time_to_save_s = _SAVING_SHARE * self.sweep.settings.signal_delay_s

    def open_folder(self, resume: bool) -> SweepFolder:
        if self._grid:
            folder: SweepFolder = SubmittedFolder(str(self.sweep_dir), resume, self.sweep.run)
        else:
            records = read_stored(self.sweep_dir).records
            is_requeued = any(record.run >= self.sweep.run and record.attempts for record in records)
            folder = SweepFolder(str(self.sweep_dir), resume or is_requeued, is_requeued=is_requeued)
        folder.code = SweepCode(self.sweep.manifest.root, lambda: self.sweep.code)
        return folder

    def planner(self, earlier: EarlierRuns, configs: Configs, settings: SweepSettings) -> Planner:
        if self._grid:
            return SubmittedPlanner(earlier, configs, settings, self._grid)
        return Planner(earlier, configs, settings)

    def is_cancelled(self) -> bool:
        return submission.is_cancelled(self.sweep_dir)

    def current_n_jobs(self, submitted: int | None) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            resized: int | None = json.loads(read_latest(submission.n_jobs_file(self.sweep_dir)))
            return resized
        return submitted

    def note_end(self, end: SweepEnd) -> None:
        self.write_note("end", pickle.dumps(end))

    def note_file(self, kind: str) -> Path:
        return submission.note_file(self.sweep_dir, self.index, kind)

    def write_note(self, kind: str, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not cost the requeue
            self.note_file(kind).parent.mkdir(parents=True, exist_ok=True)  # a task may have emptied the folder
            write_atomically(self.note_file(kind), data)


class SubmittedFolder(SweepFolder):
    """A grid's folder, which the allocations of an array share. The login node has given each job a record."""

    def __init__(self, sweep_dir: str, resume: bool, run: int) -> None:
        # The login node has marked every job that must run as waiting, so any other status is from before a requeue.
        super().__init__(sweep_dir, resume, is_requeued=True, run=run)

    def _take_lock(self) -> None:
        with contextlib.suppress(OSError):  # without the lock, Slurm's queue still shows that the folder is in use
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def _tidy_up(self) -> None:
        """The login node has done that. What looks unfinished now may be another allocation's work."""

    def begin(self) -> None:
        self.code.start()

    def note_all_started(self) -> None:
        """Other allocations may still have jobs to start."""
        if all(record.attempts for record in read_stored(self.dir).records):
            super().note_all_started()


class SubmittedPlanner(Planner):
    """It repeats the plans of the login node."""

    def __init__(
        self, earlier: EarlierRuns, configs: Configs, settings: SweepSettings, jobs: Mapping[int, SubmittedJob]
    ) -> None:
        super().__init__(earlier, configs, settings)
        self._jobs, self._records = jobs, {record.id: record for record in earlier.stored.records}

    def plan(
        self, given: Sequence[str], num: int, trial: TrialInfo | None = None, *, must_run: bool = False
    ) -> Planned:
        submitted = self._jobs[num]
        job = self._configs.compose(given, num, os.path.normpath(self.earlier.dir / submitted.folder))
        job = replace(job, doubted_files=submitted.doubted_files)
        if (record := self._records.get(submitted.record_id)) is None:
            log.warning(f"The record of job {num} is missing or damaged, so the job runs with a new record.")
            record = new_record(submitted.record_id, job, self.earlier)
        elif record.attempts:  # if it is still marked as running, the allocation was killed before its requeue
            record.status = next_status(record.status, StopReason.INTERRUPT)
        if self.earlier.has_ended(record):
            return Planned(job, record, is_kept=True)
        return Planned(
            job, record, moves_aside=[self._records[each] for each in submitted.moves_aside if each in self._records]
        )
