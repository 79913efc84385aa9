"""The files of a job that may go: those written into its folder while it ran, and that nothing else needs."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from hydra.core.utils import setup_globals
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.clean.jobs import Choice
from ddp_launcher.history.aside import is_of_the_sweep
from ddp_launcher.history.job_folders import named_paths
from ddp_launcher.program.configs import paths_into
from ddp_launcher.results.configs import read_configs
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.store.record import JobRecord

# Configs, logs and metrics, ours and those of common frameworks and trackers, at any depth.
_KEPT = ("*.yaml", "*.yml", "*.log", "failure.txt", "metrics.*", "*results.json", "events.out.tfevents.*", "mlflow.db")
_KEPT_FOLDERS = ("wandb", "mlruns")


@dataclass(frozen=True)
class Cleaning:
    record: JobRecord
    files: list[tuple[Path, int]]  # each with its size
    spared_because: str = ""
    others: int = 0  # files that stay, since the job has not written them or another job needs them


def plan_cleaning(sweep: SweepJobs, choice: Choice) -> list[Cleaning]:
    """One entry for each job folder but those of the best. `sweep.dir` must be a resolved path."""
    records = [record for record in (*sweep.table.jobs, *sweep.table.superseded) if record.attempts]
    in_folder: dict[Path, list[JobRecord]] = defaultdict(list)  # the latest last
    for record in sorted(records, key=lambda record: record.run):
        in_folder[Path(os.path.normpath(sweep.dir / record.folder))].append(record)
    kept = {*choice.best, *choice.spared}
    needed = _needed_by(sweep, [record for record in (*sweep.table.jobs, *sweep.table.superseded) if record in kept])
    plan = []
    for folder, jobs in in_folder.items():
        if not set(choice.best).isdisjoint(jobs):
            continue
        if spared := [record for record in jobs if record in choice.spared]:
            plan.append(Cleaning(spared[-1], [], choice.spared[spared[-1]]))
        elif folder.resolve() != folder or not folder.is_relative_to(sweep.dir):
            plan.append(Cleaning(jobs[-1], [], "its folder is a link, or outside the sweep's folder"))
        elif sweep.info.cwd and Path(sweep.info.cwd).resolve().is_relative_to(folder):
            plan.append(Cleaning(jobs[-1], [], "its folder holds the working directory"))
        else:
            found = {name for record in jobs for name in record.found_files}
            files = [(path, path.stat()) for path in _files_in(folder, sweep, found, in_folder)]
            own = [
                (path, stat.st_size)
                for path, stat in files
                if _was_running(jobs, stat.st_mtime) and needed.isdisjoint(_up_to(folder, path))
            ]
            plan.append(Cleaning(jobs[-1], own, others=len(files) - len(own)))
    return sorted(plan, key=lambda cleaning: cleaning.record.job)


def _was_running(jobs: Sequence[JobRecord], time: float) -> bool:
    attempts = (attempt for record in jobs for attempt in record.attempt_log)
    return any(0 <= time - attempt["started_at"] <= (attempt["seconds"] or 0) for attempt in attempts)


def _needed_by(sweep: SweepJobs, kept: list[JobRecord]) -> set[Path]:
    """What the kept jobs name in their configs, and the targets of the links in their folders and in the sweep's."""
    configs = read_configs(kept, sweep.dir, sweep.info.output_subdir)
    values = {f"={value}" for config in configs for value in (config or {}).values() if isinstance(value, str | list)}
    values |= {override for record in kept for override in record.overrides}
    folders = [sweep.dir / record.folder for record in kept if record.attempts]
    walked = (Path(parent, name) for folder in folders for parent, *names in os.walk(folder) for name in chain(*names))
    links = (path for path in chain(walked, sweep.dir.iterdir()) if path.is_symlink())
    resolved = {path for record in kept if record.attempts for path in _resolved_paths(sweep, record)}
    return {Path(os.path.realpath(link)) for link in links} | named_paths(values, sweep.info.cwd) | resolved


def _resolved_paths(sweep: SweepJobs, record: JobRecord) -> list[Path]:
    """What the job's config names through `${...}`."""
    saved = sweep.dir / record.folder / (sweep.info.output_subdir or ".hydra")
    with contextlib.suppress(OSError, ValueError, yaml.YAMLError, OmegaConfBaseException):
        if "${" in (saved / "config.yaml").read_text("utf-8"):
            setup_globals()  # Hydra's resolvers
            config: Any = OmegaConf.merge(*(OmegaConf.load(saved / name) for name in ("config.yaml", "hydra.yaml")))
            found = paths_into(config, str(sweep.dir), str(sweep.dir / record.folder), sweep.info.cwd)
            return [sweep.dir / path for _, _, path in found]
    return []


def _files_in(folder: Path, sweep: SweepJobs, found: Collection[str], job_folders: Collection[Path]) -> Iterator[Path]:
    """Apart from links, what describes the job, and what belongs to another job or another sweep."""

    def is_kept_at_top(name: str) -> bool:
        is_ours = name in (".ddp", "console", sweep.info.output_subdir) or (
            folder == sweep.dir and is_of_the_sweep(name)
        )
        return is_ours or name in found

    waiting = [folder] if folder.is_dir() else []
    while waiting:
        parent = waiting.pop()
        for entry in list(os.scandir(parent)):
            path = Path(entry.path)
            if parent == folder and is_kept_at_top(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                is_foreign = path in job_folders or os.path.ismount(path) or (path / ".ddp").exists()
                waiting += [] if is_foreign or entry.name in _KEPT_FOLDERS else [path]
            elif entry.is_file(follow_symlinks=False) and not any(fnmatchcase(entry.name, kept) for kept in _KEPT):
                yield path


def _up_to(folder: Path, path: Path) -> list[Path]:
    return [each for each in (path, *path.parents) if each.is_relative_to(folder)]
