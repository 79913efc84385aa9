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
from ddp_launcher.protocol import Value
from ddp_launcher.store import records as stored
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.lock import lock_file, take_lock
from ddp_launcher.store.records import JobRecord

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Entry:
    name: str
    record: JobRecord
    status_if_not_run: str = "waiting"


class SweepFolder:
    def __init__(self, sweep_dir: str, resume: bool) -> None:
        self.dir = Path(os.path.abspath(sweep_dir))
        self._jobs_dir = stored.jobs_dir(self.dir)
        self._resume = resume
        self._warned = False
        self._names: set[str] = set()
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
            take_lock(self._lock, self.dir)
            self._load()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        os.close(self._lock)

    def _load(self) -> None:
        records = stored.read_records(self.dir)
        self._run = 1 + max((record.run for record in records.values()), default=0)
        for unfinished in self._jobs_dir.glob("*.tmp"):
            unfinished.unlink()
        for path, record in records.items():
            entry = Entry(path.stem, record)
            if not record.attempts:
                path.unlink()
                continue
            if record.status in ("running", "waiting"):
                record.status = "interrupted"
                self.save(entry)
            self._names.add(entry.name)
            self._by_fingerprint[record.fingerprint].append(entry)
            self._by_folder[record.folder].append(entry)

    def job_folder(self, entry: Entry) -> str:
        return os.path.normpath(self.dir / entry.record.folder)

    def record_file(self, entry: Entry) -> Path:
        return self._jobs_dir / f"{entry.name}.json"

    def enter(self, job: Job) -> Entry:
        """The job's record: under `resume`, an earlier one with the same config if there is one."""
        num = job.spec.num
        if self._resume and (earlier := self._by_fingerprint.get(job.fingerprint)):
            entry = min(earlier, key=lambda entry: (entry.record.job != num, entry.record.status != "done"))
            earlier.remove(entry)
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
        entry.record.run = self._run
        return entry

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
        for old in self._by_folder.pop(entry.record.folder, []):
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
                record.value_file = None if value.json else f"{entry.name}.pkl"
                if record.value_file:
                    write_atomically(self._jobs_dir / record.value_file, value.pickled)
            write_atomically(self.record_file(entry), json.dumps(record.as_json()).encode())
        except OSError as error:  # the job's result still reaches the sweeper
            if not self._warned:
                self._warned = True
                log.warning(f"Cannot record jobs in {self._jobs_dir}: {error.strerror}. A resume would repeat them.")

    def saved_value(self, entry: Entry) -> object:
        """Raises if the value is lost."""
        record = entry.record
        return pickle.loads((self._jobs_dir / record.value_file).read_bytes()) if record.value_file else record.value
