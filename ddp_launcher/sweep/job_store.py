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
from ddp_launcher.history.plan import Planned
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import JobStatus, Step, next_status
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol.node import METRICS_FILE, Collected, Metrics, Stamp, Usage, Value
from ddp_launcher.store.metrics import append_line, for_record, has_lines, read_curves
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.records import record_file
from ddp_launcher.sweep import attempts
from ddp_launcher.sweep.lanes import Lanes
from ddp_launcher.sweep.usage import set_usage

_MOST_REFRESHES_PER_S = 10  # of running jobs' records, all together


class JobStore:
    def __init__(
        self, folder: SweepFolder, post: Callable[[StartRecorded], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self.folder = folder
        self.records: list[JobRecord] = []  # of this run
        self._post, self._lanes = post, Lanes(on_error)
        self._planned: dict[int, Planned] = {}  # by number, the jobs that run
        self._start_times: dict[int, float] = {}  # of the jobs that run, by the monotonic clock
        self._usage: dict[int, dict[str, Usage]] = {}  # by job and node, of the job's latest attempt
        self._refreshed_at: dict[int, float] = {}  # when a running job's record was last written
        self._launched_at = time.time()

    def add(self, planned: Planned) -> None:
        """Call it before the job is submitted."""
        self.folder.enter(planned)
        self.records.append(record := planned.record)
        if planned.is_kept:  # it gets no events, so save here that it is a part of this run
            self._lanes.add(record, functools.partial(self.folder.amend, record), is_urgent=False)
        else:
            self._planned[record.job] = planned
            attempts.note_resume(record)

    def record_of(self, job: Job) -> JobRecord:
        return self._planned[job.num].record

    def after_writes(self, record: JobRecord, call: Callable[[], object]) -> None:
        """Calls back, on another thread, once the job's record and metrics file hold all of its events so far."""
        self._lanes.add(record, call)

    def close(self) -> None:
        self._lanes.close()

    def on_event(self, event: events.SweepEvent) -> None:
        if not isinstance(event, events.JobEvent):
            return
        record = self.record_of(event.job)
        match event:
            case events.JobQueued(_, failure) | events.JobHeld(_, failure):
                self._update(record, next_status(record.status, Step.QUEUE), failure)
            case events.JobStarting():
                self._on_starting(record, event)
            case events.MetricsLogged(job, _, metrics):
                self._on_metrics(record, job, metrics)
            case events.MetricsCollected(job, collected):
                self._on_collected(record, job, collected)
            case events.UsageMeasured(job, node, usage):
                self._usage[job.num][node] = usage
                set_usage(record, self._usage[job.num].values())
            case events.CodeImported(_, files):
                names = (os.path.relpath(path, self.folder.code.root) for path in files)
                record.imports = sorted({*(record.imports or ()), *names})
            case events.JobWatched():
                self._on_watched(record, event)
            case events.FailureFound(job, report):
                self._lanes.add(record, functools.partial(_write_report, job, report))
            case events.JobDoubted(_, suspicion):
                record.suspect_files = {suspicion.path: suspicion.reason} | record.suspect_files
                self._lanes.add(record, functools.partial(self.folder.save, replace(record)))
            case events.JobEnded(_, status, result, failure):
                self._update(record, status, failure, result.value if result else None)
            case _:
                assert_never(event)

    def _on_starting(self, record: JobRecord, event: events.JobStarting) -> None:
        self._start_times[record.job] = time.monotonic()
        record.status, record.started_at = next_status(record.status, Step.START), time.time()
        record.world_size, record.hosts, record.devices = event.ranks, event.hosts, event.devices
        record.threads, record.versions, record.attempts = event.threads, event.versions, record.attempts + 1
        record.seconds = record.failure = record.imports = None
        record.step, record.progress_at, record.stall, record.lost_node = None, record.started_at, None, False
        record.first_started_at = record.first_started_at or record.started_at
        self._usage[record.job] = {}
        set_usage(record, [])
        attempts.note_start(record, self._launched_at, event.room)
        stamp = Stamp(str(record_file(self.folder.dir, record.id)), record.started_at, record.attempts)
        self.folder.code.stamp(record, wait=False)
        started, metrics_file = replace(record), Path(event.job.spec.output_dir, METRICS_FILE)

        def write_start() -> None:
            if started.attempts == 1:
                moves_aside = self._planned[record.job].moves_aside
                record.found_files = started.found_files = self.folder.make_room(record, moves_aside)
                if has_lines(metrics_file):  # from an earlier run of the same config
                    _archive(metrics_file, "earlier_metrics.jsonl")
            else:  # a launcher that was killed has not put the last values into the record
                curves = read_curves(metrics_file)
                last = {name: for_record(curve[-1][1]) for name, curve in curves.items()}
                record.collected = started.collected = sorted({*record.collected} - curves.keys() | curves.collected)
                record.metrics = started.metrics = {**record.metrics, **last}
            _archive(_report_file(event.job), "earlier_failures.txt")
            self.folder.save(started)
            self._post(StartRecorded(event.attempt_id, stamp, started.first_started_at or stamp.started_at))

        self._lanes.add(record, write_start)

    def _on_metrics(self, record: JobRecord, job: Job, metrics: Metrics) -> None:
        if not metrics.is_repeat:
            record.collected = [name for name in record.collected if name not in metrics.values]
            record.best_by = {name: by for name, by in record.best_by.items() if name not in metrics.values}
            self._add_values(record, job, metrics.step, metrics.values, metrics.line)

    def _on_collected(self, record: JobRecord, job: Job, collected: Collected) -> None:
        own = (
            record.metrics.keys() - record.collected
        )  # perhaps from an earlier attempt, of which the rank knows nothing
        if values := {name: value for name, value in collected.values.items() if name not in own}:
            record.collected = sorted({*record.collected, *values})
            self._add_values(record, job, collected.step, values, collected.lines)
        record.best_by = record.best_by | collected.best_by

    def _add_values(
        self, record: JobRecord, job: Job, step: int | None, values: dict[str, float], lines: bytes | None
    ) -> None:
        # A new dict, since the live view reads the old one on its own thread.
        record.metrics = {**record.metrics, **{name: for_record(value) for name, value in values.items()}}
        record.step, record.progress_at, record.stall = step, time.time(), None
        if lines:
            self._lanes.add(record, functools.partial(append_line, job.spec.output_dir, lines))

    def _on_watched(self, record: JobRecord, event: events.JobWatched) -> None:
        """Lets the record on disk follow a running job, for `status`. A new or ended stall is written at once."""
        now, has_news = time.monotonic(), event.stall != record.stall
        record.progress_at, record.stall = max(record.progress_at or 0, time.time() - event.quiet_s), event.stall
        pause_s = len(self._start_times) / _MOST_REFRESHES_PER_S
        if has_news or now >= self._refreshed_at.get(record.job, 0) + pause_s:
            self._refreshed_at[record.job] = now
            self._lanes.add(record, functools.partial(self.folder.save, replace(record)), is_urgent=False)

    def _update(
        self, record: JobRecord, status: JobStatus, failure: Failure | None, value: Value | None = None
    ) -> None:
        start_time = self._start_times.pop(record.job, None)
        record.status, record.stall = status, None
        self._refreshed_at.pop(record.job, None)
        if failure:
            record.failure, record.lost_node = failure.summary, failure.node_lost
        if start_time is not None:
            record.seconds = round(time.monotonic() - start_time, 3)
            attempts.note_end(record)
        if value:
            record.value_text, record.plain_value = value.text, value.plain
            record.value, record.value_file = (
                (json.loads(value.json), None) if value.json else (None, f"{record.id}.pkl")
            )
        has_run = record.job in self._usage  # in any attempt of this run: a held job ends long after its last one
        write = functools.partial(self._write, replace(record), value, has_run=has_run)
        self._lanes.add(record, write, is_urgent=start_time is not None)

    def _write(self, record: JobRecord, value: Value | None, *, has_run: bool) -> None:
        if has_run:  # at its start, git may not have answered yet
            self.folder.code.stamp(record, wait=True)
        if record.has_result:
            record.folder_seen = os.path.isdir(self.folder.earlier.job_folder(record))
        self.folder.save(record, value.pickled if value else None)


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
