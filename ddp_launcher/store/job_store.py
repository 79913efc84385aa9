"""Keeping each job's record and failure report up to date with the coordinator's events."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.coordinator import events
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.protocol.node import Metrics, Stamp, Value
from ddp_launcher.store.metrics import append_line, for_record, forget_attempts, read_curves
from ddp_launcher.store.records import JobRecord
from ddp_launcher.store.sweep_folder import Entry, SweepFolder


class JobStore:
    def __init__(self, folder: SweepFolder, on_recorded: Callable[[int, Stamp], None]) -> None:
        self.folder = folder
        self.records: list[JobRecord] = []  # of this run
        self._on_recorded = on_recorded
        self._entries: dict[int, Entry] = {}
        self._started: dict[int, float] = {}

    def add(self, entry: Entry) -> None:
        """Before its job is submitted."""
        self._entries[entry.record.job] = entry
        self.records.append(entry.record)

    def record_of(self, job: Job) -> JobRecord:
        return self._entries[job.num].record

    def on_event(self, event: events.SweepEvent) -> None:
        match event:
            case events.JobQueued(job):
                self._update(job, "waiting")
            case events.JobStarting():
                self._on_starting(event)
            case events.FailureFound(job, report):
                with contextlib.suppress(OSError):  # a full disk may be the failure itself
                    _report_file(job).parent.mkdir(parents=True, exist_ok=True)
                    _report_file(job).write_text(report, errors="backslashreplace")
            case events.JobRetrying(job, failure):
                self._update(job, "waiting", failure)
            case events.MetricsLogged(job, _, metrics):
                self._on_metrics(job, metrics)
            case events.JobEnded(job, stopped_as=status) if status:
                self._update(job, status)
            case events.JobEnded(job, result=result) if result:
                self._update(job, "done", value=result.value)
            case events.JobEnded(job, failure=failure) | events.ValueRejected(job, failure) if failure:
                self._update(job, "failed", failure)
            case events.JobEnded(job, starts=starts):
                self._update(job, "interrupted" if starts else self._entries[job.num].status_if_not_run)

    def _on_starting(self, event: events.JobStarting) -> None:
        entry = self._entries[event.job.num]
        self.folder.take_over(entry)
        _file_away_report(event.job)
        self._started[event.job.num] = time.monotonic()
        record = entry.record
        record.status, record.started_at, record.devices = "running", time.time(), event.devices
        record.world_size, record.hosts = event.ranks, event.hosts
        record.threads, record.versions = event.threads, event.versions
        record.seconds = record.failure = record.value = record.value_text = record.value_file = None
        record.plain_value = None
        if record.replaced or not record.attempts:  # the folder may hold another run's
            record.metrics = {}
            forget_attempts(event.job.spec.output_dir)
        else:  # a launcher that was killed has not saved them
            curves = read_curves(event.job.spec.output_dir)
            record.metrics = {**record.metrics, **{name: for_record(curve[-1][1]) for name, curve in curves.items()}}
        record.replaced = False
        record.attempts += 1
        self.folder.save(entry)
        self._on_recorded(
            event.attempt_id, Stamp(str(self.folder.record_file(entry)), record.started_at, record.attempts)
        )

    def _on_metrics(self, job: Job, metrics: Metrics) -> None:
        record = self.record_of(job)
        # A new dict, since the live view reads the old one on its own thread.
        record.metrics = {**record.metrics, **{name: for_record(value) for name, value in metrics.values.items()}}
        if metrics.line:
            with contextlib.suppress(OSError):  # the record's own write reports a full disk
                append_line(job.spec.output_dir, metrics.line)

    def _update(self, job: Job, status: str, failure: Failure | None = None, value: Value | None = None) -> None:
        entry = self._entries[job.num]
        if (started := self._started.pop(job.num, None)) is not None:
            entry.record.seconds = round(time.monotonic() - started, 3)
        entry.record.status = status
        if status in ("done", "pruned"):
            entry.record.folder_seen = os.path.isdir(job.spec.output_dir)
        if failure:
            entry.record.failure = failure.summary
        self.folder.save(entry, value)


def _report_file(job: Job) -> Path:
    return Path(job.spec.output_dir, "failure.txt")


def _file_away_report(job: Job) -> None:
    earlier = Path(job.spec.output_dir, "console", "earlier_failures.txt")
    with contextlib.suppress(OSError):
        text = _report_file(job).read_bytes()
        earlier.parent.mkdir(exist_ok=True)
        with earlier.open("ab") as file:
            file.write(text + b"\n")
        _report_file(job).unlink()
