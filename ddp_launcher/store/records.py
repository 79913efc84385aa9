"""Reading and writing the records in a sweep's folder."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import migration
from ddp_launcher.store.record import FIELDS, FORMAT, JobRecord, TrialInfo, jobs_dir
from ddp_launcher.system.files import read_latest, write_atomically

_KINDS = {
    **dict.fromkeys(("job", "attempts", "run"), int),
    **dict.fromkeys(("fingerprint", "folder", "status"), str),
    "overrides": list,
    "metrics": dict,
    "attempt_log": list,
}


@dataclass(frozen=True)
class Stored:
    records: list[JobRecord]  # in job order
    damaged: list[Path]
    migrated: list[JobRecord]  # those of `records` whose files have an earlier format


def record_file(sweep_dir: Path, record_id: str) -> Path:
    return jobs_dir(sweep_dir) / f"{record_id}.json"


def read_stored(sweep_dir: Path) -> Stored:
    records, damaged, migrated = [], [], []
    for path in sorted(jobs_dir(sweep_dir).glob("*.json")):
        with contextlib.suppress(FileNotFoundError):  # a sweep that starts removes the records of jobs that never ran
            record, stored_format = _read(path)
            records += [record] if record else []
            damaged += [] if record else [path]
            migrated += [record] if record and stored_format < FORMAT else []
    if migrated:
        migration.upgrade_together(migrated, records, sweep_dir)
    return Stored(sorted(records, key=lambda record: (record.job, record.run)), damaged, migrated)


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
    return read_stored(sweep_dir).records


def write_record(sweep_dir: Path, record: JobRecord) -> None:
    write_atomically(record_file(sweep_dir, record.id), json.dumps(record.as_json()).encode())


def read_record(path: Path) -> JobRecord | None:
    """None if it is damaged."""
    return _read(path)[0]


def _read(path: Path) -> tuple[JobRecord | None, int]:
    """The record, and the format in which it is stored."""
    try:
        data = json.loads(read_latest(path))
        if (stored_format := data["format"]) > FORMAT:
            raise LauncherError(
                f"{path} has format {stored_format}, and this hydra-ddp-launcher reads up to format {FORMAT}. "
                "Upgrade it, or use another hydra.sweep.dir."
            )
        data["id"] = path.stem
        if stored_format < FORMAT:
            data = migration.upgrade_record(data)
        if not all(isinstance(data[name], kind) for name, kind in _KINDS.items()):
            return None, FORMAT
        data.update(status=JobStatus(data["status"]), trial=data.get("trial") and TrialInfo(**data["trial"]))
        return JobRecord(**{name: data[name] for name in FIELDS if name in data}), stored_format
    except FileNotFoundError:
        raise
    except (OSError, ValueError, KeyError, TypeError):
        return None, FORMAT
