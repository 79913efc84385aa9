"""Moving an earlier job's files out of a folder that another config is about to get."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.node import METRICS_FILE
from ddp_launcher.store.history import Entry
from ddp_launcher.store.records import JobRecord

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


def list_files(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def move_aside(
    sweep_dir: Path, old: Entry, new: JobRecord, job_folders: Callable[[], list[str]]
) -> tuple[str, set[str]]:
    """Returns the old job's new folder, and the names that were copied there and not moved.

    It goes file by file, so that after a kill a second call moves the rest.
    """
    folder, target = Path(os.path.normpath(sweep_dir / new.folder)), os.path.join(EARLIER, old.name)
    names = set(list_files(str(folder))) - set(old.record.found_files)
    if Path.cwd().is_relative_to(folder.resolve()):  # as with hydra.run.dir=. ; the project itself must not move
        names &= {".hydra", "console", METRICS_FILE, "failure.txt"}
    elif new.folder == ".":
        names -= {*filter(is_of_the_sweep, names), *(other.partition(os.sep)[0] for other in job_folders())}
        if os.access(sweep_dir.parent, os.W_OK):  # move beside the sweep's folder, which the new task may empty
            target = os.path.join(os.pardir, f"{sweep_dir.name}.{EARLIER}", old.name)
    copied = names & _named_by(new.overrides, folder)
    try:
        (destination := Path(os.path.normpath(sweep_dir / target))).mkdir(parents=True, exist_ok=True)
        for name in names - copied:
            shutil.move(folder / name, destination)  # it refuses to replace a file
        for name in copied:
            if (folder / name).is_dir():
                shutil.copytree(folder / name, destination / name, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy2(folder / name, destination)
    except OSError as error:
        raise LauncherError(
            f"{folder} holds an earlier job with another config, which cannot be moved to {target}: {error}. "
            "Move it yourself, or choose another hydra.sweep.dir."
        ) from None
    return target, copied


def _named_by(overrides: list[str], folder: Path) -> set[str]:
    """The folder's entries that overrides point into, as `checkpoint=exp/last.pt` does. The new job needs those."""
    paths = (Path(os.path.realpath(override.partition("=")[2].strip("'\""))) for override in overrides)
    inside = (path.relative_to(folder.resolve()) for path in paths if folder.resolve() in path.parents)
    return {path.parts[0] for path in inside}
