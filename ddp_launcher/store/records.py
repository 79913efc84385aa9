"""The stored state of a sweep. docs/folder.md describes the format, which is a promise to users."""

import contextlib
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypedDict

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.files import read_latest, write_atomically

FORMAT = 1


class LoggedAttempt(TypedDict):
    launched_at: float | None  # when its launcher started, which tells resumes and Slurm allocations apart
    started_at: float
    seconds: float | None
    status: str  # stays `running` if the launcher is killed
    failure: str | None
    devices: list[str]
    hosts: list[str]


@dataclass(slots=True)
class JobRecord:
    job: int
    overrides: list[str]
    fingerprint: str
    folder: str  # relative to the sweep folder, which may be moved
    status: JobStatus = JobStatus.WAITING
    run: int = 1  # the latest start of the sweep that included this job
    attempts: int = 0
    started_at: float | None = None
    seconds: float | None = None
    devices: list[str] = field(default_factory=list)
    value: Any = None
    value_text: str | None = None
    value_file: str | None = None
    failure: str | None = None
    # The fields from here on are optional, since the first release did not write them.
    resolved: str | None = None
    replaced: bool = False
    folder_seen: bool = False
    world_size: int | None = None
    threads: int | None = None
    hosts: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    plain_value: str | None = None  # JSON text, which may contain NaN
    metrics: dict[str, float | str] = field(default_factory=dict)  # "nan", "inf" and "-inf" are text
    trial: dict[str, Any] | None = None
    first_started_at: float | None = None
    variables: str | None = None  # see `Job.variables`
    config_name: str | None = None
    outdated: bool = False  # a trial's job whose config has changed since, and that waits to run again
    rerun_overrides: list[str] = field(default_factory=list)  # those that `rerun --replace` has added to `overrides`
    code: str | None = None  # a hash of the user's code; see store/code.py
    git_commit: str | None = None
    git_dirty: bool | None = None
    found_files: list[str] = field(default_factory=list)  # what its folder held before its first start
    step: int | None = None  # of the last `log_metrics` call
    progress_at: float | None = None  # when the running job last printed, logged a metric or finished a collective
    stall: str | None = None  # where the ranks are, while the job has shown no progress for `stall_s`
    # What the latest attempt has used; None for what could not be measured. A MB is 2**20 bytes.
    peak_memory_mb: int | None = None  # of all its processes, on all nodes
    peak_gpu_memory_mb: int | None = None  # on its fullest card
    gpu_total_memory_mb: int | None = None  # the size of that card
    gpu_use_percent: int | None = None  # the share of the time in which its cards computed
    attempt_log: list[LoggedAttempt] = field(default_factory=list)  # see store/attempts.py

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **{f.name: getattr(self, f.name) for f in fields(self)}, "status": self.status.value}


_REQUIRED = frozenset(itertools.takewhile("resolved".__ne__, (f.name for f in fields(JobRecord))))
_KINDS = {
    "job": int,
    "overrides": list,
    "fingerprint": str,
    "folder": str,
    "attempts": int,
    "run": int,
    "metrics": dict,
    "attempt_log": list,
}


def jobs_dir(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "jobs"


def scan_records(sweep_dir: Path) -> Iterator[tuple[Path, JobRecord | None]]:
    """Each record's file and its record, which is None if the file is damaged."""
    for path in sorted(jobs_dir(sweep_dir).glob("*.json")):
        with contextlib.suppress(FileNotFoundError):  # a sweep that starts removes the records of jobs that never ran
            yield path, read_record(path)


def read_records(sweep_dir: Path) -> dict[Path, JobRecord]:
    """All undamaged records, in job order."""
    whole = [(path, record) for path, record in scan_records(sweep_dir) if record]
    return dict(sorted(whole, key=lambda item: item[1].job))


def damaged_records(sweep_dir: Path) -> list[Path]:
    return [path for path, record in scan_records(sweep_dir) if record is None]


def require_sweep(sweep_dir: Path) -> None:
    if not jobs_dir(sweep_dir).is_dir():
        if not sweep_dir.exists():
            raise LauncherError(f"{sweep_dir} holds no sweep: there is no such folder.")
        raise LauncherError(
            f"{sweep_dir} holds no sweep of hydra/launcher=ddp. Name the sweep's own folder, which has multirun.yaml: "
            "hydra.sweep.dir, or by default multirun/DATE/TIME."
        )


def read_sweep(sweep_dir: Path) -> list[JobRecord]:
    require_sweep(sweep_dir)
    return list(read_records(sweep_dir).values())


def current_jobs(records: Sequence[JobRecord]) -> list[JobRecord]:
    """The last run's jobs, and the earlier trials of the search that it continues. Only these can win."""
    records = [record for record in records if not record.replaced]
    last_run = max((record.run for record in records), default=0)
    latest = [record for record in records if record.run == last_run]
    current = latest_search(records) if any(record.trial for record in latest) else latest
    return [record for record in current if not record.outdated]


def latest_search(records: Sequence[JobRecord]) -> list[JobRecord]:
    """The trials of the folder's latest search, in order, each with its latest record."""
    trials = sorted(
        (record for record in records if record.trial and not record.replaced), key=lambda record: record.run
    )
    latest = [(record.trial or {})["search"] for record in trials[-1:]]
    by_job = {record.job: record for record in trials if (record.trial or {})["search"] in latest}
    return [by_job[job] for job in sorted(by_job)]


def write_record(path: Path, record: JobRecord) -> None:
    write_atomically(path, json.dumps(record.as_json()).encode())


def read_record(path: Path) -> JobRecord | None:
    """None if it is damaged."""
    try:
        data = json.loads(read_latest(path))
        if data["format"] > FORMAT:
            raise LauncherError(
                f"{path} has format {data['format']}, and this hydra-ddp-launcher reads up to format {FORMAT}. "
                "Upgrade it, or use another hydra.sweep.dir."
            )
        record = JobRecord(**{f.name: data[f.name] for f in fields(JobRecord) if f.name in data or f.name in _REQUIRED})
        record.status = JobStatus(record.status)
    except FileNotFoundError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return record if all(isinstance(getattr(record, name), kind) for name, kind in _KINDS.items()) else None
