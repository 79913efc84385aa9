"""From format 1 to format 2, as a folder is read. No other code knows what an earlier release has stored.

Format 1 grew from release to release, so any field but the first fourteen may be missing. The next run in the folder
saves the records in format 2.
"""

import contextlib
import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ddp_launcher.store.record import JobRecord, LoggedAttempt
from ddp_launcher.store.table import make_table, of_search, superseded_trials


def upgrade_record(data: dict[str, Any]) -> dict[str, Any]:
    new = {"metrics": {}, **data, "first_run": data["run"]}
    if data.get("replaced"):  # format 1 does not say by which job
        new["replaces"] = [data["id"]]
    if data.get("outdated"):
        new["outdated_in"] = 0
    if trial := data.get("trial"):
        new["trial"] = {"space": [], "first_job": data["job"], **trial}
    if not data.get("attempt_log"):
        new["attempt_log"] = [] if data["started_at"] is None else [_last_attempt(data)]
    return new


def upgrade_together(old: list[JobRecord], records: list[JobRecord], sweep_dir: Path) -> None:
    """What format 1 left for each reader to work out from all records. `old` are those that come from it."""
    if unnamed := [record for record in old if not record.config_name]:
        named = sorted((record for record in records if record.config_name), key=lambda record: record.run)
        config_name = named[0].config_name if named else _latest_config_name(sweep_dir)
        for record in unnamed:
            record.config_name = config_name
    final_runs = [(record, record.trial) for record in old if record.trial and record.is_final_run]
    for record, trial in final_runs:  # a round was the final runs of one run
        finalists = {each.finalist or 0 for other, each in final_runs if other.run == record.run}
        superseded = superseded_trials(of_search(records, trial.search))
        record.trial = replace(trial, finalists=sorted(finalists), superseded_trials=superseded)
    # A run without `resume` numbered its jobs from 0 again, and readers gave the earlier jobs free numbers.
    table = [record for record in make_table(old).jobs if not record.trial]
    free_numbers = itertools.count(1 + max(record.job for record in records))
    last_run, taken = max(record.run for record in old), set()
    for record in sorted(table, key=lambda record: (record.run != last_run, record.run, record.job)):
        if record.job in taken:
            record.job = next(free_numbers)
        taken.add(record.job)


def upgrade_info(data: dict[str, Any], sweep_dir: Path) -> dict[str, Any]:
    has_own_folder = any(
        word.startswith(("hydra.sweep.dir=", "hydra.sweep.subdir=")) for word in data.get("command", ())
    )
    is_run_dir = "run" in data.get("command", ()) and not has_own_folder and (sweep_dir / "console").is_dir()
    return {**data, "is_run_dir": is_run_dir, "is_one_of_tasks": str(data.get("engine")).endswith("tasks")}


def _last_attempt(data: dict[str, Any]) -> LoggedAttempt:
    status = data["status"]
    if data["seconds"] is None:
        status = "running"
    elif status == "waiting":  # for a retry, or for its turn in a resume
        status = "failed" if data["failure"] else "interrupted"
    return LoggedAttempt(
        launched_at=None,
        started_at=data["started_at"],
        seconds=data["seconds"],
        status=status,
        failure=data["failure"],
        devices=data["devices"],
        hosts=data.get("hosts", []),
        free_devices=[],
        n_jobs=None,
    )


def _latest_config_name(sweep_dir: Path) -> str | None:
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError, yaml.YAMLError):
        name = yaml.load((sweep_dir / "multirun.yaml").read_bytes(), yaml.BaseLoader)["hydra"]["job"]["config_name"]
        return None if name == "null" else str(name).removesuffix(".yaml")
    return None
