"""The records in a sweep's folder, and which earlier job a new one continues."""

import contextlib
import itertools
import json
import logging
import os
import pickle
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.node import Value
from ddp_launcher.store import records as stored
from ddp_launcher.store import requests, submission
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.lock import lock_file, take_lock
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo, write_info

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Entry:
    name: str
    record: JobRecord
    status_if_not_run: str = "waiting"


class SweepFolder:
    final_statuses: tuple[str, ...] = ("done", "pruned")  # a job that is taken up with one of these does not run again

    def __init__(self, sweep_dir: str, resume: bool, *, is_submitted: bool = False) -> None:
        """`is_submitted`: in a Slurm allocation, for which the login node has claimed the folder."""
        self.dir = Path(os.path.abspath(sweep_dir))
        self._jobs_dir = stored.jobs_dir(self.dir)
        self._resume, self._is_submitted = resume, is_submitted
        # While this file exists, the run that it names has replaced all earlier ones.
        self._replacing_file = self._jobs_dir.parent / "replacing"
        self.info: SweepInfo | None = None  # None where the login node has written it
        self._is_replacing = self._is_info_saved = self._warned = False
        self._names: set[str] = set()
        self._owners: dict[str, int] | None = {}  # this run's job in each folder, until two have shared one
        # Earlier runs' jobs that have started, and so own their folder.
        self._by_fingerprint: dict[str, list[Entry]] = defaultdict(list)
        self._by_folder: dict[str, list[Entry]] = defaultdict(list)
        try:
            self._jobs_dir.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(lock_file(self.dir), os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise LauncherError(
                f"hydra.sweep.dir={sweep_dir} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def save_info(self) -> None:
        """Not before a job has passed all checks, since it takes the place of the earlier run's."""
        if self.info and not self._is_info_saved:
            self._is_info_saved = True
            with contextlib.suppress(OSError):  # the records' own write reports a full disk
                write_info(self.dir, self.info)

    def close(self) -> None:
        os.close(self._lock)

    def _open(self) -> None:
        if not self._is_submitted:
            submission.refuse_if_queued(self.dir)
        take_lock(self._lock, self.dir)
        if not self._is_submitted:
            submission.forget(self.dir)
            requests.withdraw_all(self.dir)  # they were meant for an earlier run
        records = stored.read_records(self.dir)
        self.run = 1 + max((record.run for record in records.values()), default=0)
        for unfinished in self._jobs_dir.glob("*.tmp"):
            unfinished.unlink()
        replacing = int(self._replacing_file.read_text() or self.run) if self._replacing_file.exists() else 0
        for path, record in records.items():
            entry = Entry(path.stem, record)
            if not record.attempts:
                path.unlink()
                continue
            if record.status in ("running", "waiting"):
                record.status = "interrupted"
                self.save(entry)
            if record.run < replacing:
                record.replaced = True
                self.save(entry)
            self._names.add(entry.name)
            self._by_fingerprint[record.fingerprint].append(entry)
            self._by_folder[record.folder].append(entry)
        self._replacing_file.unlink(missing_ok=True)

    def note_all_started(self) -> None:
        """Each of this run's jobs has taken its own forerunner's place, so the other earlier jobs still count."""
        with contextlib.suppress(OSError):
            self._replacing_file.unlink()

    def earlier_records(self) -> list[JobRecord]:
        """Those that `resume` can take up."""
        return [
            old.record for olds in self._by_fingerprint.values() for old in olds if not old.record.replaced
        ] * self._resume

    def job_folder(self, entry: Entry) -> str:
        return os.path.normpath(self.dir / entry.record.folder)

    def record_file(self, entry: Entry) -> Path:
        return self._jobs_dir / f"{entry.name}.json"

    def enter(self, job: Job) -> Entry:
        """The job's record: under `resume`, an earlier one with the same config if there is one."""
        self.save_info()
        num = job.spec.num
        if self._resume and (earlier := self._same_jobs(job.fingerprint, job.resolved)):
            entry = min(earlier, key=lambda e: (e.record.replaced, e.record.job != num, e.record.status != "done"))
            self._by_fingerprint[job.fingerprint].remove(entry)
            entry.record.job, entry.record.overrides = num, job.overrides
            entry.status_if_not_run = "failed" if entry.record.status == "failed" else "interrupted"
        else:
            folder = os.path.relpath(job.spec.output_dir, self.dir)
            if self._resume and folder in self._by_folder:
                folder = self._unused_folder(job, folder)
            stem = f"{num}-{job.fingerprint[:12]}"
            names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
            name = next(name for name in names if name not in self._names)
            self._names.add(name)
            entry = Entry(name, JobRecord(num, job.overrides, job.fingerprint, folder))
        entry.record.run, entry.record.resolved, entry.record.trial = self.run, job.resolved, job.trial
        self._warn_of_shared_folder(entry.record)
        return entry

    def _warn_of_shared_folder(self, record: JobRecord) -> None:
        if self._owners is not None and (owner := self._owners.setdefault(record.folder, record.job)) != record.job:
            self._owners = None
            log.warning(
                f"Jobs {owner} and {record.job} share the folder {self.dir / record.folder}, so they write over each "
                "other's config, logs and metrics. Put ${hydra.job.num} into hydra.sweep.subdir."
            )

    def _same_jobs(self, fingerprint: str, resolved: str | None) -> list[Entry]:
        return [old for old in self._by_fingerprint.get(fingerprint, ()) if old.record.resolved in (None, resolved)]

    def _unused_folder(self, job: Job, taken: str) -> str:
        names = (f"{'job' if taken == '.' else taken}-{n}" for n in itertools.count(2))
        folder = next(name for name in names if name not in self._by_folder and not (self.dir / name).exists())
        owner = " ".join(self._by_folder[taken][0].record.overrides)
        log.warning(
            f"{job.title} is new, and folder {taken} holds a job with another config "
            f"({owner}). It runs in {self.dir / folder}."
        )
        self._by_folder[folder] = []
        return folder

    def take_over(self, entry: Entry) -> None:
        """Without `resume`, a job writes over an earlier run's folder, as under any launcher."""
        if self._resume:
            return
        if self._by_folder and not self._is_replacing:
            self._is_replacing = True
            with contextlib.suppress(OSError):
                write_atomically(self._replacing_file, str(self.run).encode())
        for twin in self._same_jobs(entry.record.fingerprint, entry.record.resolved):  # in whichever folder
            self._by_fingerprint[twin.record.fingerprint].remove(twin)
            twin.record.replaced = True
            self.save(twin)
        for old in self._by_folder.pop(entry.record.folder, []):
            with contextlib.suppress(ValueError):
                self._by_fingerprint[old.record.fingerprint].remove(old)
            if old.record.status == "done":
                log.warning(
                    f"Job {entry.record.job} writes over a finished job in {self.job_folder(old)}. "
                    "hydra.launcher.resume=true would keep it."
                )
            for suffix in (".json", ".pkl"):
                with contextlib.suppress(OSError):
                    (self._jobs_dir / (old.name + suffix)).unlink()

    def save(self, entry: Entry, value: Value | None = None) -> None:
        record = entry.record
        try:
            if value:
                record.value_text = value.text
                record.value = json.loads(value.json) if value.json else None
                record.plain_value = value.plain
                record.value_file = None if value.json else f"{entry.name}.pkl"
                if record.value_file:
                    write_atomically(self._jobs_dir / record.value_file, value.pickled)
            write_atomically(self.record_file(entry), json.dumps(record.as_json()).encode())
        except OSError as error:  # the job's result still reaches the sweeper
            if not self._warned:
                self._warned = True
                log.warning(f"Cannot record jobs in {self._jobs_dir}: {error.strerror}. A resume would repeat them.")

    def saved_value(self, entry: Entry) -> object:
        """Raises LauncherError, with the reason, if the job has to run again."""
        record = entry.record
        if record.replaced:
            raise LauncherError("a later run without resume has replaced the one that finished it")
        # A folder that the leader never saw is on another node's disk.
        if record.folder_seen and not os.path.isdir(self.job_folder(entry)):
            raise LauncherError(f"its folder {self.job_folder(entry)} is gone")
        try:
            return (
                pickle.loads((self._jobs_dir / record.value_file).read_bytes()) if record.value_file else record.value
            )
        except Exception as error:
            raise LauncherError(f"its saved value cannot be read: {error}") from None
