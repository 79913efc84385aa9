"""Which files `hydra-ddp clean` may delete. Nothing here deletes anything."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.aside import is_of_the_sweep
from ddp_launcher.store.records import JobRecord, current_jobs
from ddp_launcher.store.sweep_info import SweepInfo

# Configs, logs and metrics, ours and those of common loggers, at any depth.
_KEPT = ("*.yaml", "*.yml", "*.log", "failure.txt", "metrics.*", "events.out.tfevents.*")
_ENDED = (JobStatus.DONE, JobStatus.PRUNED, JobStatus.FAILED, JobStatus.CANCELLED)


@dataclass(frozen=True)
class Cleaning:
    record: JobRecord
    files: list[tuple[Path, int]]  # each with its size
    spared_because: str = ""


def plan_cleaning(
    sweep_dir: Path,
    records: Sequence[JobRecord],
    best: Collection[JobRecord],
    configs: Sequence[Sequence[JobRecord]],
    info: SweepInfo,
    *,
    is_live: bool,
) -> list[Cleaning]:
    """One entry for each folder of a job that is not among the `best`.

    `configs` has the repeats of each config. `sweep_dir` must be a resolved path.
    """
    folders = {id(record): Path(os.path.normpath(sweep_dir / record.folder)) for record in records}
    best_ids, current = set(map(id, best)), set(map(id, current_jobs(records)))
    unfinished = {id(record) for record in records if record.status not in _ENDED and not record.replaced}
    undecided = {id(record) for repeats in configs if not unfinished.isdisjoint(map(id, repeats)) for record in repeats}
    owners = {folders[id(record)]: record for record in records if id(record) in best_ids | unfinished | undecided}
    plan: dict[Path, Cleaning] = {}
    for record in sorted(records, key=lambda record: record.run):  # the latest job decides for a shared folder
        folder = folders[id(record)]
        if id(record) in best_ids or not record.attempts:
            continue
        if id(record) in unfinished:
            reason = f"it is {record.status if is_live else 'unfinished'}, and may need its checkpoint"
        elif id(record) in undecided:
            reason = "its config has an unfinished repeat, and may turn out to be the best"
        elif owner := owners.get(folder):
            if record.replaced:  # the folder is no longer this job's
                continue
            reason = f"job {owner.job} has the same folder"
        elif is_live and id(record) not in current:
            reason = "the running sweep may still take it up"
        elif folder.resolve() != folder or not folder.is_relative_to(sweep_dir):
            reason = "its folder is a link, or outside the sweep's folder"
        elif info.cwd and Path(info.cwd).resolve().is_relative_to(folder):
            reason = "its folder holds the working directory"
        else:
            files = _own_files(folder, record, set(folders.values()), info, is_sweep_dir=folder == sweep_dir)
            plan[folder] = Cleaning(record, list(files))
            continue
        plan[folder] = Cleaning(record, [], reason)
    return sorted(plan.values(), key=lambda cleaning: cleaning.record.job)


def _own_files(
    folder: Path, record: JobRecord, job_folders: set[Path], info: SweepInfo, *, is_sweep_dir: bool
) -> Iterator[tuple[Path, int]]:
    def is_kept_at_top(name: str) -> bool:
        is_ours = name in (".ddp", "console", info.output_subdir) or (is_sweep_dir and is_of_the_sweep(name))
        return is_ours or name in record.found_files

    waiting = [folder] if folder.is_dir() else []
    while waiting:
        parent = waiting.pop()
        for entry in list(os.scandir(parent)):
            path = Path(entry.path)
            if parent == folder and is_kept_at_top(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False) and path not in job_folders and not os.path.ismount(path):
                waiting.append(path)
            elif entry.is_file(follow_symlinks=False) and not any(fnmatchcase(entry.name, kept) for kept in _KEPT):
                yield path, entry.stat(follow_symlinks=False).st_size
