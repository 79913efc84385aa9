"""A sweep's folder, locked for one run: reading the earlier runs' records, and writing this run's."""

import contextlib
import logging
import os
import pickle
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus, StopReason, next_status
from ddp_launcher.store import aside
from ddp_launcher.store import records as stored
from ddp_launcher.store.code import SweepCode, latest_version
from ddp_launcher.store.files import read_latest, write_atomically
from ddp_launcher.store.history import Displaced, Entry, History, stand_in_for_damaged
from ddp_launcher.store.lock import lock_file, take_lock
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo, keep_info, write_info
from ddp_launcher.store.table_jobs import split_table

log = logging.getLogger(__name__)


class SweepFolder:
    def __init__(self, sweep_dir: str, resume: bool, *, is_requeued: bool = False) -> None:
        # A job with one of these statuses does not run again. A requeue repeats no job that has ended.
        self.final_statuses = {JobStatus.DONE, JobStatus.PRUNED}
        if is_requeued:
            self.final_statuses |= {JobStatus.FAILED, JobStatus.CANCELLED}
        self.dir = Path(os.path.abspath(sweep_dir))
        self.info: SweepInfo | None = None  # None in a Slurm allocation, since the login node has written it
        self.digest_variables: Callable[[Iterable[str]], dict[str, str | None]] = lambda _: {}  # for `info`
        self.code = SweepCode(self.dir, lambda: latest_version(self.dir))
        self._jobs_dir, self._resume = stored.jobs_dir(self.dir), resume
        # This file holds the number of a run without `resume`, until that run has started all its jobs.
        # If the run is cut short, the next resume must run its missing jobs, and not take older results for them.
        self._replacing_file = self._jobs_dir.parent / "replacing"
        self._must_note_replacing = self._is_info_saved = self._has_warned_of_disk = False
        self._owners: dict[str, int] | None = {}  # this run's job in each folder, until two have shared one
        self._amending, self._restoring = threading.Lock(), threading.Lock()
        self._on_disk: dict[str, JobRecord] = {}  # by name, to write them again if a task deletes them
        self._never_started: list[Path] = []  # earlier runs' records that this run's take the place of
        try:
            self._make_files()
        except OSError as error:
            raise LauncherError(
                f"hydra.sweep.dir={sweep_dir} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        try:
            self._history = History(self._open(), lambda name: (self.dir / name).exists())
        except BaseException:
            self.close()
            raise

    def _make_files(self) -> None:
        self._jobs_dir.mkdir(parents=True, exist_ok=True)
        self._lock = lock_file(self.dir).open("a+b", buffering=0)

    def _open(self) -> Iterator[Entry]:
        """Takes the lock, sets `run`, and yields the earlier jobs that have started."""
        take_lock(self._lock.fileno(), self.dir)
        found = dict(stored.scan_records(self.dir))
        records = {path: record for path, record in found.items() if record}
        self.run = 1 + max((record.run for record in records.values()), default=0)
        for unfinished in self._jobs_dir.glob("*.tmp"):
            unfinished.unlink(missing_ok=True)
        replacing_run = int(self._replacing_file.read_text() or self.run) if self._replacing_file.exists() else 0
        self._on_disk = started = {path.stem: record for path, record in records.items() if record.attempts}
        as_read = {name: replace(record) for name, record in started.items()}
        self._never_started = [path for path, record in records.items() if not record.attempts]
        for record in records.values():
            record.status = next_status(record.status, StopReason.INTERRUPT)  # if its launcher was killed
            record.replaced |= record.run < replacing_run
        split_table([record for record in started.values() if not record.trial])  # renumbers; saved below
        for name, record in started.items():
            if record != as_read[name]:
                self.save(name, record)
            yield Entry(name, record)
        self._must_note_replacing = bool(started) and not self._resume
        self._replacing_file.unlink(missing_ok=True)
        owned = {record.folder for record in self._on_disk.values()}
        for path in sorted(found.keys() - records.keys()):
            log.warning(f"{path} is damaged, so its job counts as not done. A copy is kept as {path.stem}.damaged.")
            with contextlib.suppress(OSError):
                shutil.copyfile(path, path.with_suffix(".damaged"))
            entry = stand_in_for_damaged(path.stem)
            if entry and entry.record.folder not in owned and (self.dir / entry.record.folder).is_dir():
                yield entry

    def close(self) -> None:
        self.code.version()  # waits for the thread that saves the code
        self._lock.close()

    def save_info(self) -> None:
        """Call it only once a job has passed all checks, since it replaces the earlier run's info and queue."""
        self.code.start()
        while self._never_started:
            self._never_started.pop().unlink(missing_ok=True)
        if self.info and not self._is_info_saved:
            self._is_info_saved = True
            with contextlib.suppress(OSError):  # the records' own write reports a full disk
                if self.run > 1:
                    keep_info(self.dir, self.run - 1)
                write_info(self.dir, self.info)

    def _note_variables(self, job: Job) -> None:
        """A swept config file or override may read a variable that the sweep's own config does not."""
        if self.info and (new := job.reads - self.info.variable_digests.keys()):
            self.info.variable_digests.update(self.digest_variables(new))
            with contextlib.suppress(OSError):
                write_info(self.dir, self.info)

    def resumable_records(self) -> list[JobRecord]:
        return [old.record for old in self._history.resumable()] if self._resume else []

    def mark_outdated(self, records: Iterable[JobRecord]) -> None:
        """Keeps these earlier jobs from winning, in case this run ends before it has repeated them."""
        ids = set(map(id, records))
        for old in self._history.resumable():
            if id(old.record) in ids:
                old.record.outdated = True
                self.save(old.name, old.record)

    def job_folder(self, record: JobRecord) -> str:
        return os.path.normpath(self.dir / record.folder)

    def record_file(self, name: str) -> Path:
        return self._jobs_dir / f"{name}.json"

    def number_for(self, job: Job) -> int:
        """A search numbers its trials itself, and a run without `resume` keeps Hydra's numbers."""
        return self._history.number_for(job) if self._resume and not job.trial else job.num

    def saved_records(self) -> list[JobRecord]:
        """Copies of the records of all runs."""
        return [replace(record) for record in self._on_disk.values()]

    def enter(self, job: Job) -> Entry:
        """The job's record: under `resume`, an earlier record with the same config if there is one."""
        self.save_info()
        self._note_variables(job)
        folder = os.path.relpath(job.spec.output_dir, self.dir)
        entry = self._history.resume(job, folder) if self._resume else self._history.new_entry(job, folder)
        record = entry.record
        record.run, record.resolved, record.trial, record.variables = self.run, job.resolved, job.trial, job.variables
        record.config_name, record.outdated = job.config_name, False
        if self._owners is not None and (owner := self._owners.setdefault(record.folder, job.num)) != job.num:
            self._owners = None
            log.warning(
                f"Jobs {owner} and {job.num} share the folder {self.job_folder(record)}, so they write over each "
                "other's config, logs and metrics. Put ${hydra.job.num} into hydra.sweep.subdir."
            )
        return entry

    def displace(self, record: JobRecord) -> Displaced:
        """Decides in memory which earlier jobs this job replaces or moves. `make_room` then changes the disk."""
        return Displaced([], []) if self._resume else self._history.displace(record)

    def make_room(self, record: JobRecord, displaced: Displaced) -> list[str]:
        """Before a job's first start. Returns the files in its folder that no job has made."""
        if self._must_note_replacing:
            with contextlib.suppress(OSError):
                write_atomically(self._replacing_file, str(self.run).encode())
            self._must_note_replacing = False
        for old in displaced.same_config:
            if not old.record.replaced:
                self._amend(old, replaced=True)
        copied: set[str] = set()
        if displaced.must_move:
            latest = max(displaced.same_folder, key=lambda old: old.record.run)
            target, copied = aside.move_aside(self.dir, latest, record, self._history.folders)
            for old in displaced.same_folder:
                self._amend(old, folder=target, found_files=[])
            folder = self.job_folder(record)
            log.info(f"Job {record.job} has another config than the earlier job in {folder}, which is now in {target}.")
        elif displaced.same_folder:
            return displaced.same_folder[-1].record.found_files
        return [name for name in aside.list_files(self.job_folder(record)) if name not in copied]

    def _amend(self, old: Entry, **changes: Any) -> None:
        """Reads the record again first, since another job's start, perhaps in another allocation, may change it."""
        with self._amending, contextlib.suppress(FileNotFoundError):
            self.save(old.name, replace(stored.read_record(self.record_file(old.name)) or old.record, **changes))

    def note_all_started(self) -> None:
        """Each job of this run has replaced its own earlier record, so the other earlier jobs still count."""
        with contextlib.suppress(OSError):
            self._replacing_file.unlink()

    def save(self, name: str, record: JobRecord, pickled_value: bytes | None = None) -> None:
        self._on_disk[name] = record
        try:
            if not self._jobs_dir.is_dir():
                with self._restoring:
                    self._restore()
            if pickled_value and record.value_file:
                write_atomically(self._jobs_dir / record.value_file, pickled_value)
            stored.write_record(self.record_file(name), record)
        except OSError as error:  # the job's result still reaches the sweeper
            if not self._has_warned_of_disk:
                self._has_warned_of_disk = True
                log.warning(f"Cannot record jobs in {self._jobs_dir}: {error.strerror}. A resume would repeat them.")

    def _restore(self) -> None:
        """Writes `.ddp` again. A single job may have the sweep's folder as its own, and its task may empty it."""
        if self._jobs_dir.is_dir():  # another job's write has come first
            return
        self._lock.close()
        self._make_files()
        take_lock(self._lock.fileno(), self.dir)
        if self.info:
            write_info(self.dir, self.info)
        for name, record in list(self._on_disk.items()):
            stored.write_record(self.record_file(name), record)

    def saved_value(self, record: JobRecord) -> object:
        """Raises LauncherError, with the reason, if the job has to run again."""
        if record.replaced:
            raise LauncherError("a later run without resume has replaced the one that finished it")
        # A folder that the leader never saw is on another node's disk.
        if record.folder_seen and not os.path.isdir(self.job_folder(record)):
            raise LauncherError(f"its folder {self.job_folder(record)} is gone")
        if record.value_file is None:
            return record.value
        try:
            return pickle.loads(read_latest(self._jobs_dir / record.value_file))
        except (Exception, SystemExit) as error:  # unpickling runs the user's code
            raise LauncherError(f"its saved value cannot be read: {type(error).__name__}") from None
