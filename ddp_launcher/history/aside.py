"""Moving an earlier job's files out of a folder that another config is about to get.

The record first gets its new folder, and lists the files as `unmoved`. So after a kill, the next run moves the rest.
"""

import errno
import itertools
import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from ddp_launcher.history.job_folders import named_paths
from ddp_launcher.protocol.node import METRICS_FILE
from ddp_launcher.store.record import JobRecord

EARLIER = "earlier"  # in the sweep's folder
# A single job may have the sweep's folder as its own. These belong to the sweep, and not to that job.
_OF_THE_SWEEP = (
    ".ddp",
    EARLIER,
    "reruns",
    "multirun.yaml",
    "optimization_results.yaml",
    "report.html",
    "slurm-*.log",
    "launcher.log",
    "launcher-*.log",
)


def is_of_the_sweep(name: str) -> bool:
    return any(map(Path(name).match, _OF_THE_SWEEP))


def list_files(folder: str | Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def new_folder_for(sweep_dir: Path, old: JobRecord) -> str:
    is_whole_sweep = old.folder == "." and not _holds_project(sweep_dir)
    is_beside = is_whole_sweep and os.access(sweep_dir.parent, os.W_OK)  # since a task may empty the sweep's folder
    parent = os.path.join(os.pardir, f"{sweep_dir.name}.{EARLIER}") if is_beside else EARLIER
    names = itertools.chain([old.id], (f"{old.id}-{count}" for count in itertools.count(2)))
    return next(folder for name in names if not (sweep_dir / (folder := os.path.join(parent, name))).exists())


def files_of(sweep_dir: Path, old: JobRecord, job_folders: Iterable[str]) -> set[str]:
    """The names in the job's folder, apart from what was there before it, and what belongs to other jobs or sweeps."""
    folder = sweep_dir / old.folder
    names = set(list_files(folder)) - set(old.found_files)
    if _holds_project(folder):  # as with hydra.run.dir=. ; the project itself must not move
        return names & {".hydra", "console", METRICS_FILE, "failure.txt"}
    if old.folder == ".":
        names -= {name for name in names if is_of_the_sweep(name)}
    inside = (
        os.path.relpath(other, old.folder)
        for other in job_folders
        if old.folder == "." or other.startswith(old.folder + os.sep)
    )
    names -= {path.partition(os.sep)[0] for path in inside}
    return {name for name in names if not _holds_sweep(folder / name)}


def copy_inputs(folder: Path, names: Collection[str], overrides: list[str], destination: Path) -> set[str]:
    """Makes the destination. What an override names, as `checkpoint=exp/last.pt` does, is copied there and stays."""
    destination.mkdir(parents=True, exist_ok=True)
    if folder.is_dir():
        shutil.copymode(folder, destination)  # a private folder's files stay private
    inside = (path.relative_to(folder.resolve()) for path in named_paths(overrides) if folder.resolve() in path.parents)
    copied = {path.parts[0] for path in inside} & set(names)
    for name in copied:
        _copy(folder / name, destination / name)
    return copied


def finish_move(sweep_dir: Path, record: JobRecord) -> None:
    for path in (Path(os.path.normpath(sweep_dir / name)) for name in record.unmoved):
        target = Path(os.path.normpath(sweep_dir / record.folder), path.name)
        try:
            if os.path.lexists(path):
                path.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:  # another file system. `shutil.move` could not go on with half a copy.
                raise
            _copy(path, target)
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _copy(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def _holds_project(folder: Path) -> bool:
    return Path.cwd().is_relative_to(folder.resolve())


def _holds_sweep(path: Path) -> bool:
    return not path.is_symlink() and any(".ddp" in folders for _, folders, _ in os.walk(path))
