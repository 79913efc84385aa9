"""Who has which job folder during a run, and the folders that no job of this run may take."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored


class JobFolders:
    """Folders are relative to the sweep's."""

    def __init__(self, earlier: EarlierRuns) -> None:
        self._earlier = earlier
        self._jobs: dict[str, int] = {}  # of this run
        self._takers: dict[str, Job] = {}  # those of them whose folder an earlier job has had
        self.may_lose_inputs = not all(map(earlier.is_resumable, earlier.standing))
        self._leaving: set[JobRecord] = set()
        self._inputs: dict[Path, list[Sequence[str]]] = defaultdict(
            list
        )  # with the overrides of each job that names it
        self._folders_of = functools.cache(_job_folders_of)

    def occupants(self, folder: str) -> list[JobRecord]:
        return self._earlier.by_folder.get(folder, [])

    def job_in(self, folder: str) -> int | None:
        return self._jobs.get(folder)

    def has_left(self, record: JobRecord) -> bool:
        """Whether a job of this run moves the record's files aside."""
        return record in self._leaving

    def unused(self, taken: str, own: str | None) -> str:
        """`own` is the folder of an earlier job with the same config."""
        names = (f"{'job' if taken == '.' else taken}-{count}" for count in itertools.count(2))
        free = (name for name in names if name not in self._jobs)
        return next(name for name in free if name == own or not (self.occupants(name) or self._path(name).exists()))

    def take_own(self, record: JobRecord, num: int) -> None:
        self._jobs[record.folder] = num

    def take_new(self, job: Job, folder: str) -> None:
        self._jobs[folder] = job.num
        if self.occupants(folder):
            self._takers[folder] = job
            self._refuse_if_input(job, folder)
        elif (path := self._path(folder)).is_dir():
            self._refuse_if_of_other_sweep(job, path)

    def take_from_earlier(self, job: Job, folder: str) -> list[JobRecord]:
        """Returns the earlier jobs whose files have to be moved aside."""
        self._refuse_if_input(job, folder)
        self._leaving.update(self.occupants(folder))
        return self.occupants(folder)

    def note_overrides(self, batch: Sequence[Sequence[str]]) -> None:
        """Takes each job's. What they name in an earlier job's folder is an input."""
        paths_in = functools.cache(lambda line: named_paths([line]))
        for given in batch if self._earlier.started else ():
            for path in {path for line in given for path in paths_in(line)}:
                self._inputs[path].append(given)

    def note_paths(self, job: Job, paths: Iterable[Path], is_trial: bool) -> None:
        """The same for what a job's config names."""
        for path in filter(os.path.exists, paths):
            self._inputs[path].append(job.given)
            for folder in self._holders(path):
                if (taker := self._takers.get(folder)) is not None:
                    self._refuse_if_input(taker, folder)
            if is_trial:
                self._refuse_if_trial_may_take(path)

    def refuse_inputs_at_risk(self, overrides: Sequence[str]) -> None:
        """For a search, which does not know beforehand which folders its trials will take."""
        for path in named_paths(overrides):
            self._refuse_if_trial_may_take(path)

    def _refuse_if_trial_may_take(self, path: Path) -> None:
        for folder in self._holders(path):
            if folder != "." and not any(map(self._earlier.is_resumable, self.occupants(folder))):
                raise LauncherError(_describe_lost_input(path, "a trial"))

    def _holders(self, path: Path) -> list[str]:
        """The earlier jobs' folders that hold this path."""
        folders = (os.path.relpath(each, self._earlier.dir.resolve()) for each in (path, *path.parents))
        return [folder for folder in folders if self.occupants(folder)]

    def _refuse_if_input(self, job: Job, folder: str) -> None:
        """A job may go on from a file in its own folder: see aside.py. But no other job would find that file whole."""
        own, found = self._path(folder), self.occupants(folder)[-1].found_files
        for path, jobs in self._inputs.items():
            is_of_job = path.is_relative_to(own) and not any(path.is_relative_to(own / name) for name in found)
            if is_of_job and any(given is not job.given for given in jobs):
                raise LauncherError(_describe_lost_input(path, f"job {job.num}"))

    def _refuse_if_of_other_sweep(self, job: Job, path: Path) -> None:
        for other in (path, *path.parents):
            if other != self._earlier.dir.resolve() and path in self._folders_of(other):
                raise LauncherError(
                    f"{job.title} would write into {path}, which belongs to the sweep in {other}. "
                    "Choose another folder."
                )

    def _path(self, folder: str) -> Path:
        return (self._earlier.dir / folder).resolve()


def named_paths(overrides: Iterable[str], cwd: str = "") -> set[Path]:
    """The existing files and folders that these overrides name, alone or within a list, with links resolved."""
    values = [line.partition("=")[2] for line in overrides if not line.lstrip("+").startswith("hydra.")]
    parts = {part.strip(" '\"") for value in values for part in (value, *re.split(r"[][{}(),:]", value))}
    paths = (os.path.join(cwd, os.path.expanduser(part)) for part in parts if part and "\0" not in part)
    return {Path(os.path.realpath(path)) for path in paths if os.path.exists(path)}


def _job_folders_of(sweep_dir: Path) -> set[Path]:
    """With the sweep's own folder. Empty if no sweep has run a job there."""
    records = read_stored(sweep_dir).records if os.path.isdir(jobs_dir(sweep_dir)) else []
    folders = {(sweep_dir / record.folder).resolve() for record in records if record.attempts}
    return {sweep_dir, *folders} if folders else set()


def _describe_lost_input(path: Path, taker: str) -> str:
    return (
        f"A job has {path} as input, and {taker} would take that folder from the earlier job that wrote it. "
        "Use another hydra.sweep.dir, or add hydra.launcher.resume=true, which gives new jobs new folders."
    )
