"""The jobs that earlier runs have started in a sweep's folder, and which of them a new job continues. No I/O."""

import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.table_jobs import first_config_name, request_key, split_table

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
    must_move: bool = False  # only other configs ran in the folder; else its files, such as a checkpoint, stay


class History:
    def __init__(self, earlier: Iterable[Entry], folder_exists: Callable[[str], bool]) -> None:
        self._folder_exists = folder_exists
        self._names: set[str] = set()
        # By `_key`. An entry leaves when a new job continues or displaces it.
        self._by_config: dict[str, list[Entry]] = defaultdict(list)
        self._by_folder: dict[str, list[Entry]] = defaultdict(list)
        entries = list(earlier)
        # Pass copies, since `split_table` renumbers records and a trial must keep its stored number.
        table, _ = split_table([replace(entry.record) for entry in entries])
        self._reserved_numbers = {record.job for record in table}
        self._own_numbers: dict[Hashable, list[int]] = defaultdict(list)  # by `_key`, and by `request_key`
        self._first_config_name = first_config_name(entry.record for entry in entries)
        for record in table:
            if not record.trial:
                self._own_numbers[_key(record.fingerprint)].append(record.job)
                self._own_numbers[self._request_key(record)].append(record.job)
        self._numbers_in_run: set[int] = set()
        self._free_numbers = itertools.count(1 + max(self._reserved_numbers, default=-1))
        for entry in entries:
            self._names.add(entry.name)
            self._by_config[_key(entry.record.fingerprint)].append(entry)
            self._by_folder[entry.record.folder].append(entry)

    def resumable(self) -> list[Entry]:
        return [old for olds in self._by_config.values() for old in olds if not old.record.replaced]

    def number_for(self, job: Job) -> int:
        """For a resume: a job keeps the number that the folder's table has for it, and a new job gets a free number."""
        own = self._own_numbers[self._request_key(job)] or self._own_numbers[_key(job.fingerprint)]
        if job.depends_on_num and job.num not in self._numbers_in_run:
            candidates = [job.num]
        else:
            candidates = sorted(own, key=job.num.__ne__) + [job.num] * (job.num not in self._reserved_numbers)
        num = next(num for num in itertools.chain(candidates, self._free_numbers) if num not in self._numbers_in_run)
        self._numbers_in_run.add(num)
        return num

    def resume(self, job: Job, folder: str) -> Entry:
        """An earlier job's entry with the same config, or else a new entry, in a folder that no earlier job has."""
        if earlier := self._same_config(job.fingerprint, job.resolved):
            entry = min(earlier, key=lambda old: _resume_order(old.record, job.num))
            for old in earlier:  # also drop the folder's replaced records, so that no other job resumes there
                if old is entry or (old.record.replaced and old.record.folder == entry.record.folder):
                    self._by_config[_key(job.fingerprint)].remove(old)
            entry.record.job, entry.record.fingerprint = job.num, job.fingerprint
            if not entry.record.rerun_overrides:
                entry.record.overrides = job.overrides
            return entry
        return self.new_entry(job, self._unused_folder(job, folder) if folder in self._by_folder else folder)

    def new_entry(self, job: Job, folder: str) -> Entry:
        stem = f"{job.num}-{_key(job.fingerprint)}"
        names = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
        self._names.add(name := next(name for name in names if name not in self._names))
        return Entry(name, JobRecord(job.num, job.overrides, job.fingerprint, folder))

    def displace(self, record: JobRecord) -> Displaced:
        same_config = self._same_config(record.fingerprint, record.resolved)
        for old in same_config:
            self._by_config[_key(record.fingerprint)].remove(old)
        same_folder = self._by_folder.pop(record.folder, [])
        is_own = any(_has_config(old.record, record.fingerprint, record.resolved) for old in same_folder)
        return Displaced(same_config, same_folder, must_move=bool(same_folder) and not is_own)

    def folders(self) -> list[str]:
        return list(self._by_folder)

    def _request_key(self, job: Job | JobRecord) -> Hashable:
        name = self._first_config_name and (job.config_name or self._first_config_name)
        return request_key(job.overrides, job.variables, name)

    def _same_config(self, fingerprint: str, resolved: str | None) -> list[Entry]:
        return [old for old in self._by_config[_key(fingerprint)] if _has_config(old.record, fingerprint, resolved)]

    def _unused_folder(self, job: Job, taken: str) -> str:
        names = (f"{'job' if taken == '.' else taken}-{n}" for n in itertools.count(2))
        folder = next(name for name in names if name not in self._by_folder and not self._folder_exists(name))
        its_overrides = next((old.record.overrides for old in self._by_folder[taken]), [])
        owner = " ".join([text for text in its_overrides if text not in job.overrides] or its_overrides)
        log.warning(
            f"{job.title} is new, and folder {taken} holds a job with another config ({owner}). It runs in {folder}."
        )
        self._by_folder[folder] = []
        return folder


def stand_in_for_damaged(name: str) -> Entry | None:
    """The file's name still gives the job's fingerprint and number, so we can keep other jobs out of its folder."""
    num, _, key = name.partition("-")
    if not num.isdecimal():
        return None
    return Entry(name, JobRecord(int(num), [], _key(key), num, JobStatus.INTERRUPTED, run=0, attempts=1))


def _key(fingerprint: str) -> str:
    """The part of a fingerprint that is in the name of the record's file."""
    return fingerprint[:12]


def _has_config(record: JobRecord, fingerprint: str, resolved: str | None) -> bool:
    return _key(record.fingerprint) == _key(fingerprint) and record.resolved in (None, resolved)


def _resume_order(record: JobRecord, num: int) -> tuple[bool, ...]:
    """Among earlier jobs with one config, prefer one not replaced, then the same number, then one that is done."""
    return record.replaced, record.job != num, record.status is not JobStatus.DONE
