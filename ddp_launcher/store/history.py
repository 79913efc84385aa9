"""The jobs that earlier runs have started in a sweep's folder, and which of them a new job continues. No I/O."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.records import JobRecord

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Entry:
    name: str  # of the record's file, without .json
    record: JobRecord

    @property
    def status_until_started(self) -> JobStatus:
        """For a job that has to run: the status that it keeps if the sweep ends before it starts."""
        if self.record.status is JobStatus.FAILED:
            return JobStatus.FAILED
        return JobStatus.INTERRUPTED if self.record.attempts else JobStatus.WAITING


@dataclass(frozen=True)
class Displaced:
    """The earlier jobs that give way when a job starts without `resume`."""

    same_config: list[Entry]  # in whichever folder
    same_folder: list[Entry]


class History:
    def __init__(self, earlier: Iterable[Entry], folder_exists: Callable[[str], bool]) -> None:
        self._folder_exists = folder_exists
        self._names: set[str] = set()
        self._by_fingerprint: dict[str, list[Entry]] = defaultdict(list)  # those that no new job has continued yet
        self._by_folder: dict[str, list[Entry]] = defaultdict(list)
        for entry in earlier:
            self._names.add(entry.name)
            self._by_fingerprint[entry.record.fingerprint].append(entry)
            self._by_folder[entry.record.folder].append(entry)

    def resumable_records(self) -> list[JobRecord]:
        return [old.record for olds in self._by_fingerprint.values() for old in olds if not old.record.replaced]

    def resume(self, job: Job, folder: str) -> Entry:
        """An earlier job with the same config, or else a new entry. That never gets an earlier job's folder."""
        if earlier := self._same_config(job.fingerprint, job.resolved):
            entry = min(earlier, key=lambda old: _reluctance(old.record, job.num))
            self._by_fingerprint[job.fingerprint].remove(entry)
            entry.record.job, entry.record.overrides = job.num, job.overrides
            return entry
        return self.new_entry(job, self._unused_folder(job, folder) if folder in self._by_folder else folder)

    def new_entry(self, job: Job, folder: str) -> Entry:
        stem = f"{job.num}-{job.fingerprint[:12]}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        self._names.add(name := next(name for name in names if name not in self._names))
        return Entry(name, JobRecord(job.num, job.overrides, job.fingerprint, folder))

    def displace(self, record: JobRecord) -> Displaced:
        displaced = Displaced(
            self._same_config(record.fingerprint, record.resolved), self._by_folder.pop(record.folder, [])
        )
        for old in {*displaced.same_config, *displaced.same_folder}:
            if old in self._by_fingerprint[old.record.fingerprint]:
                self._by_fingerprint[old.record.fingerprint].remove(old)
        return displaced

    def _same_config(self, fingerprint: str, resolved: str | None) -> list[Entry]:
        return [old for old in self._by_fingerprint.get(fingerprint, ()) if old.record.resolved in (None, resolved)]

    def _unused_folder(self, job: Job, taken: str) -> str:
        names = (f"{'job' if taken == '.' else taken}-{n}" for n in itertools.count(2))
        folder = next(name for name in names if name not in self._by_folder and not self._folder_exists(name))
        owner = " ".join(next((old.record.overrides for old in self._by_folder[taken]), ()))
        log.warning(
            f"{job.title} is new, and folder {taken} holds a job with another config ({owner}). It runs in {folder}."
        )
        self._by_folder[folder] = []
        return folder


def _reluctance(record: JobRecord, num: int) -> tuple[bool, ...]:
    """Among earlier jobs with one config, prefer one that still counts, then the same number, then one that is done."""
    return record.replaced, record.job != num, record.status is not JobStatus.DONE
