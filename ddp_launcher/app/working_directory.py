"""Noticing jobs that write into the working directory, which they all share."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ddp_launcher.coordinator.job import Job
from ddp_launcher.program import configs

log = logging.getLogger(__name__)

# What a person or a shell writes meanwhile, and the databases and folders of tools that keep their runs apart.
_EXPECTED = re.compile(
    r"\..*|.*(\.(py|ipynb|ya?ml|md|sh|log|out|err|db(-\w+)?)|~)|__pycache__|multirun|outputs|wandb|ml(runs|artifacts)"
)
_MOST_ENTRIES = 200  # of each folder
_MOST_LOOKS = 4  # a sweep's jobs run the same code, so the first few tell


class WorkingDirectory:
    def __init__(self, sweep_dir: Path) -> None:
        self._sweep_dir = os.path.realpath(sweep_dir)
        self._before = set(self._files(os.getcwd()))
        self._looks_left = _MOST_LOOKS

    def warn_of_writes(self, ended: Job) -> None:
        if not self._looks_left:
            return
        self._looks_left -= 1
        changed = sorted(set(self._files(os.getcwd())) - self._before)
        if changed and not configs.changes_directory(configs.unpack(ended.spec.config)):
            self._looks_left = 0
            log.warning(
                f"{os.path.relpath(changed[0][0])} was written in the working directory, which all jobs share. "
                "If jobs write there, one may read or overwrite another's files. "
                "With hydra.job.chdir=true, each job works in its own folder."
            )

    def _files(self, folder: str, depth: int = 2) -> Iterator[tuple[str, int]]:
        """Each with the time of its last change."""
        console = {os.fstat(fd).st_ino for fd in (1, 2)}
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES):
                if _EXPECTED.fullmatch(entry.name) or entry.inode() in console or folder == self._sweep_dir:
                    continue
                if entry.is_file(follow_symlinks=False):
                    yield entry.path, entry.stat().st_mtime_ns
                elif depth > 1 and entry.is_dir(follow_symlinks=False):
                    yield from self._files(entry.path, depth - 1)
