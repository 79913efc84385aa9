"""Keeping each job's record and failure report up to date with the coordinator's events.

Records change in memory at once. The disk follows on a separate lane for each job, so a slow write delays no other job.
"""

import contextlib
import functools
import json
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ddp_launcher.coordinator import events
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.inputs import StartRecorded
from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol.node import METRICS_FILE, Metrics, Stamp, Usage, Value
from ddp_launcher.store import attempts
from ddp_launcher.store.history import Entry
from ddp_launcher.store.lanes import Lanes
from ddp_launcher.store.metrics import append_line, for_record, has_lines, read_curves
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.sweep_folder import SweepFolder
from ddp_launcher.store.usage import set_usage

_MOST_REFRESHES_PER_S = 10  # of running jobs' records, all together


class JobStore:
    def __init__(
        self, folder: SweepFolder, post: Callable[[StartRecorded], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self.folder = folder
        self.records: list[JobRecord] = []  # of this run
        self._post, self._lanes = post, Lanes(on_error)
        self._entries: dict[int, Entry] = {}
        self._start_times: dict[int, float] = {}  # of the jobs that run, by the monotonic clock
        self._usage: dict[int, dict[str, Usage]] = {}  # by job and node, of the job's latest attempt
        self._refreshed_at: dict[int, float] = {}  # when a running job's record was last written
        self._launched_at = time.time()

    def add(self, entry: Entry, *, is_finished: bool) -> None:
        """Call it before the job is submitted."""
        self.folder.code.start()
        self._entries[entry.record.job] = entry
        self.records.append(entry.record)
        if is_finished:  # a kept job gets no events, so save its new number and run here
            self._lanes.add(entry, functools.partial(self.folder.save, entry.name, entry.record), is_urgent=False)
        else:
            attempts.note_resume(entry.record)

    def record_of(self, job: Job) -> JobRecord:
        return self._entries[job.num].record

    def after_writes(self, num: int, call: Callable[[], object]) -> None:
        """Calls back, on another thread, once the job's record and metrics file hold all of its events so far."""
        self._lanes.add(self._entries[num], call)

    def close(self) -> None:
        self._lanes.close()

    def on_event(self, event: events.SweepEvent) -> None:
        if not isinstance(event, events.JobEvent):
            return
        entry = self._entries[event.job.num]
        match event:
            case events.JobQueued(_, failure) | events.JobHeld(_, failure):
                self._update(entry, JobStatus.WAITING, failure)
            case events.JobStarting():
                self._on_starting(entry, event)
            case events.MetricsLogged(job, _, metrics):
                self._on_metrics(entry, job, metrics)
            case events.UsageMeasured(job, node, usage):
                self._usage[job.num][node] = usage
                set_usage(entry.record, self._usage[job.num].values())
            case events.JobWatched():
                self._on_watched(entry, event)
            case events.FailureFound(job, report):
                self._lanes.add(entry, functools.partial(_write_report, job, report))
            case events.JobDoubted():
                pass
            case events.JobEnded(_, status, result, failure):
                self._update(entry, status, failure, result.value if result else None)
            case events.ValueRejected(_, status, failure):
                self._update(entry, status, failure)
            case _:
                assert_never(event)

    def _on_starting(self, entry: Entry, event: events.JobStarting) -> None:
        record = entry.record
        is_first_attempt = record.replaced or not record.attempts
        self._start_times[record.job] = time.monotonic()
        record.status, record.started_at, record.devices = JobStatus.RUNNING, time.time(), event.devices
        record.world_size, record.hosts = event.ranks, event.hosts
        record.threads, record.versions = event.threads, event.versions
        record.seconds = record.failure = record.value = record.value_text = record.value_file = None
        record.plain_value, record.replaced, record.attempts = None, False, record.attempts + 1
        record.step, record.progress_at, record.stall = None, record.started_at, None
        self._usage[record.job] = {}
        set_usage(record, [])
        attempts.note_start(record, self._launched_at)
        if is_first_attempt:
            record.metrics, record.first_started_at = {}, record.started_at
        stamp = Stamp(str(self.folder.record_file(entry.name)), record.started_at, record.attempts)
        self.folder.code.stamp(record, wait=False)
        displaced, started = self.folder.displace(record), replace(record)
        folder = Path(event.job.spec.output_dir)

        def write_start() -> None:
            if started.attempts == 1:
                record.found_files = started.found_files = self.folder.make_room(record, displaced)
            if is_first_attempt:
                if has_lines(str(folder)):  # from an earlier run of the same config
                    _archive(folder / METRICS_FILE, "earlier_metrics.jsonl")
            else:  # a launcher that was killed has not put the last values into the record
                last = {name: for_record(curve[-1][1]) for name, curve in read_curves(folder).items()}
                record.metrics = started.metrics = {**record.metrics, **last}
            _archive(_report_file(event.job), "earlier_failures.txt")
            self.folder.save(entry.name, started)
            self._post(StartRecorded(event.attempt_id, stamp, started.first_started_at or stamp.started_at))

        self._lanes.add(entry, write_start)

    def _on_metrics(self, entry: Entry, job: Job, metrics: Metrics) -> None:
        record = entry.record
        # A new dict, since the live view reads the old one on its own thread.
        record.metrics = {**record.metrics, **{name: for_record(value) for name, value in metrics.values.items()}}
        record.step, record.progress_at, record.stall = metrics.step, time.time(), None
        if metrics.line:
            self._lanes.add(entry, functools.partial(append_line, job.spec.output_dir, metrics.line))

    def _on_watched(self, entry: Entry, event: events.JobWatched) -> None:
        """Lets the record on disk follow a running job, for `status`. A new or ended stall is written at once."""
        record, now = entry.record, time.monotonic()
        has_news = event.stall != record.stall
        record.progress_at, record.stall = max(record.progress_at or 0, time.time() - event.quiet_s), event.stall
        pause_s = len(self._start_times) / _MOST_REFRESHES_PER_S
        if has_news or now >= self._refreshed_at.get(record.job, 0) + pause_s:
            self._refreshed_at[record.job] = now
            self._lanes.add(entry, functools.partial(self.folder.save, entry.name, replace(record)), is_urgent=False)

    def _update(self, entry: Entry, status: JobStatus, failure: Failure | None, value: Value | None = None) -> None:
        record, start_time = entry.record, self._start_times.pop(entry.record.job, None)
        is_rejected = record.status is JobStatus.DONE and status is JobStatus.FAILED  # see `ValueRejected`
        record.status, record.stall = status, None
        self._refreshed_at.pop(record.job, None)
        if start_time is not None:
            record.seconds = round(time.monotonic() - start_time, 3)
        if failure:
            record.failure = failure.summary
        if start_time is not None or is_rejected:
            attempts.note_end(record)
        if value:
            record.value_text, record.plain_value = value.text, value.plain
            record.value, record.value_file = (
                (json.loads(value.json), None) if value.json else (None, f"{entry.name}.pkl")
            )
        has_run = record.job in self._usage  # in any attempt of this run: a held job ends long after its last one
        write = functools.partial(self._write, entry.name, replace(record), value, has_run=has_run)
        self._lanes.add(entry, write, is_urgent=start_time is not None)

    def _write(self, name: str, record: JobRecord, value: Value | None, *, has_run: bool) -> None:
        if has_run:  # at its start, git may not have answered yet
            self.folder.code.stamp(record, wait=True)
        if record.status in (JobStatus.DONE, JobStatus.PRUNED):
            record.folder_seen = os.path.isdir(self.folder.job_folder(record))
        self.folder.save(name, record, value.pickled if value else None)


def _report_file(job: Job) -> Path:
    return Path(job.spec.output_dir, "failure.txt")


def _write_report(job: Job, report: str) -> None:
    with contextlib.suppress(OSError):  # a full disk may be the failure itself
        _report_file(job).parent.mkdir(parents=True, exist_ok=True)
        _report_file(job).write_text(report, errors="backslashreplace")


def _archive(path: Path, name: str) -> None:
    """Moves a file's content to the end of a file in the job's console folder."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        (path.parent / "console").mkdir(exist_ok=True)
        with (path.parent / "console" / name).open("ab") as earlier:
            shutil.copyfileobj(file, earlier)
            earlier.write(b"\n")
        path.unlink()
