"""What the earlier runs have left in a sweep's folder, as a new run finds it. Nothing here changes the folder."""

import contextlib
import os
import pickle
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.store.table import make_table, of_search
from ddp_launcher.system.files import read_latest


class EarlierRuns:
    def __init__(
        self, sweep_dir: str | Path, *, resume: bool, is_requeued: bool = False, run: int | None = None
    ) -> None:
        """`is_requeued` if a scheduler has started this run again. Then no job that has ended is repeated.

        `run` is the new run's number, if it has one already.
        """
        self.dir, self.is_requeued = Path(os.path.abspath(sweep_dir)), is_requeued
        self.stored = read_stored(self.dir)
        self.run = run or 1 + max((record.run for record in self.stored.records), default=0)
        self.started = [record for record in self.stored.records if record.attempts]
        owned = {record.folder for record in self.started}
        stand_ins = filter(None, (_stand_in(path.stem, self.run - 1) for path in self.stored.damaged))
        self.started += [each for each in stand_ins if each.folder not in owned and (self.dir / each.folder).is_dir()]
        self.by_folder: dict[str, list[JobRecord]] = {}  # the latest last
        for record in sorted(self.started, key=lambda record: (record.run, record.started_at or 0)):
            self.by_folder.setdefault(record.folder, []).append(record)
        # The latest run without `resume`. Older jobs give it no result, and give way where it needs their folders.
        self.fresh_run = self._unfinished_fresh_run() if resume else self.run
        info = read_info(self.dir)
        places = dict.fromkeys(filter(None, [*info.former_dirs, info.sweep_dir]))
        self.former_dirs = [place for place in places if Path(place).resolve() != self.dir.resolve()]
        continued = {earlier for record in self.started for earlier in record.replaces if earlier != record.id}
        # Those of `started` that no later job has run in place of.
        self.standing = [record for record in self.started if record.id not in continued]

    def is_resumable(self, record: JobRecord) -> bool:
        is_replaced = record.id in record.replaces  # by a job that format 1 has not named; see store/migration.py
        return record.run >= self.fresh_run and not is_replaced

    def resumable(self) -> list[JobRecord]:
        return list(filter(self.is_resumable, self.standing))

    def resumable_search(self) -> list[JobRecord]:
        """The jobs of the latest search, in order, each with its latest record."""
        trials = sorted((record for record in self.resumable() if record.trial), key=lambda record: record.run)
        latest = trials[-1].trial if trials else None
        by_number = {record.job: record for record in of_search(trials, latest.search)} if latest else {}
        return [by_number[num] for num in sorted(by_number)]

    def table(self) -> list[JobRecord]:
        return make_table(self.started).jobs

    def job_folder(self, record: JobRecord) -> str:
        return os.path.normpath(os.path.join(self.dir, record.folder))

    def has_ended(self, record: JobRecord) -> bool:
        """Whether the job need not run again. A search keeps a failed trial, whereas a grid repeats a failed job."""
        if self.is_requeued:
            return record.has_result or record.status in (JobStatus.FAILED, JobStatus.CANCELLED)
        return record.has_result or bool(record.trial and record.status is JobStatus.FAILED)

    def saved_value(self, record: JobRecord) -> object:
        """Raises LauncherError, with the reason, if the job has to run again."""
        # A folder that the leader never saw is on another node's disk.
        if record.folder_seen and not os.path.isdir(self.job_folder(record)):
            raise LauncherError(f"its folder {self.job_folder(record)} is gone")
        if record.value_file is None:
            return record.value
        try:
            return pickle.loads(read_latest(jobs_dir(self.dir) / record.value_file))
        except (Exception, SystemExit) as error:  # unpickling runs the user's code
            raise LauncherError(f"its saved value cannot be read: {type(error).__name__}") from None

    def _unfinished_fresh_run(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return int(fresh_run_file(self.dir).read_text() or self.run)
        return 0


def fresh_run_file(sweep_dir: Path) -> Path:
    """Holds the number of a run without `resume`, until all its jobs have started.

    If that run is cut short, a resume has to run its missing jobs, and must not take older results for them.
    """
    return sweep_dir / ".ddp" / "replacing"


def short(fingerprint: str) -> str:
    """The part of a fingerprint that is in a record's id."""
    return fingerprint[:12]


def _stand_in(record_id: str, run: int) -> JobRecord | None:
    """For a damaged record. Its id still has the job's number and fingerprint, so other jobs keep out of its folder."""
    num, _, rest = record_id.partition("-")
    if not num.isdecimal():
        return None
    return JobRecord(record_id, int(num), [], short(rest), num, JobStatus.INTERRUPTED, run=run, attempts=1)
