"""Moving an earlier job's files out of a folder that another config is about to get."""

import os
import shutil
from collections.abc import Collection
from pathlib import Path

from ddp_launcher.errors import LauncherError

EARLIER = "earlier"  # in the sweep's folder
# A single job may have the sweep's folder as its own. These belong to the sweep, and not to that job.
_OF_THE_SWEEP = (".ddp", EARLIER, "reruns", "multirun.yaml", "optimization_results.yaml", "report.html", "slurm-*.log")


def list_files(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def move_aside(folder: Path, target: Path, staying: Collection[str], *, is_sweep_dir: bool) -> None:
    """File by file, so that after a kill a second call moves the rest. `staying` names files that are not the job's."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        for name in list_files(str(folder)):
            if name not in staying and not (is_sweep_dir and any(map(Path(name).match, _OF_THE_SWEEP))):
                shutil.move(folder / name, target)  # it refuses to replace a file
    except OSError as error:
        raise LauncherError(
            f"{folder} holds an earlier job with another config, which cannot be moved to {target}: {error}. "
            "Move it yourself, or choose another hydra.sweep.dir."
        ) from None
