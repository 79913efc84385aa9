"""One job over all its attempts: its record, and its failure reports."""

import contextlib
import logging
import time
from datetime import datetime

from ddp_launcher import protocol as m
from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job, describe
from ddp_launcher.coordinator.placement import Lease
from ddp_launcher.report.console import Console
from ddp_launcher.store import paths
from ddp_launcher.store.job_store import Entry, JobStore

log = logging.getLogger(__name__)


class Tracker:
    def __init__(self, job: Job, entry: Entry, store: JobStore, console: Console) -> None:
        self.job, self.record = job, entry.record
        self._entry, self._store, self._console = entry, store, console
        self.title = describe(job.spec.num, job.overrides)
        self.restarts_left = job.spec.max_restarts
        self.starts = 0  # in this run
        self.resolved: bytes | None = None
        self.result: m.Returned | None = None
        self.failure: Failure | None = None
        self.callbacks_ran = False
        self._first_start: datetime | None = None
        self._started = 0.0
        self._earlier_status = "interrupted" if self.record.status == "done" else self.record.status

    def mark_waiting(self) -> None:
        self.record.status = "waiting"
        self._store.save(self._entry)

    def start(self, lease: Lease, hosts: list[str], master_addr: str, master_port: int) -> m.Start:
        """`hosts` names the lease's nodes, and is empty on one machine."""
        prefixes = [f"{host}:" for host in hosts] or [""]
        devices = [prefix + device for prefix, part in zip(prefixes, lease, strict=True) for device in part.devices]
        self._store.take_folder(self._entry)
        self._file_away_report()
        self._first_start = self._first_start or datetime.now()
        self._started = time.monotonic()
        self.starts += 1
        record = self.record
        record.status, record.started_at, record.devices = "running", time.time(), devices
        record.seconds = record.failure = None
        record.attempts += 1
        self._store.save(self._entry)
        ranks = sum(part.ranks for part in lease)
        details = [f"{ranks} rank{'s' * (ranks > 1)}", f"port {master_port}"]
        details += [f"{label} {','.join(names)}" for label, names in (("on", hosts), ("devices", devices)) if names]
        log.info(f"{self.title} started: {', '.join(details)}")
        return m.Start(master_addr, master_port, self.starts - 1, self._first_start, self.resolved)

    def report(self, failure: Failure) -> None:
        """Print and save it now, while the other ranks may still be stopping."""
        folder = self.job.spec.output_dir
        log_path = None
        if failure.rank is not None and self.starts:
            log_path = str(paths.console_log(folder, failure.rank, self.starts - 1))
        text = failures.report(self.title, failure, log_path)
        self._console.write(text, is_stderr=True)
        with contextlib.suppress(OSError):  # a full disk may be the failure itself
            paths.failure_report(folder).parent.mkdir(parents=True, exist_ok=True)
            paths.failure_report(folder).write_text(text, errors="backslashreplace")

    def settle(self, result: m.Returned | None, failure: Failure | None) -> None:
        """Record the job's end."""
        self.result, self.failure = result, failure
        record = self.record
        if record.status == "running":
            record.seconds = round(time.monotonic() - self._started, 3)
        if result or failure or self.starts:
            record.status = "done" if result else "failed" if failure else "interrupted"
            record.failure = failure.summary if failure else None
        else:
            record.status = self._earlier_status
        self._store.save(self._entry, result.value if result else None)

    def _file_away_report(self) -> None:
        folder = self.job.spec.output_dir
        with contextlib.suppress(OSError):
            text = paths.failure_report(folder).read_bytes()
            paths.earlier_failures(folder).parent.mkdir(exist_ok=True)
            with paths.earlier_failures(folder).open("ab") as file:
                file.write(text + b"\n")
            paths.failure_report(folder).unlink()
