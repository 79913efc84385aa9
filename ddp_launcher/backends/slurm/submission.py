"""`.ddp/slurm`: a sweep that was handed to Slurm. The login node and the allocations meet only in these files."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.backends.slurm import commands
from ddp_launcher.errors import LauncherError
from ddp_launcher.store.record import FORMAT
from ddp_launcher.system.files import read_latest, write_atomically


@dataclass(frozen=True)
class Submission:
    dir: Path  # the sweep's
    job_id: str
    allocations: int

    def save(self) -> None:
        data = {"format": FORMAT, **dataclasses.asdict(self), "dir": None}  # the folder may be moved
        write_atomically(files_of(self.dir) / "submission.json", json.dumps(data).encode())

    @staticmethod
    def read(sweep_dir: Path) -> "Submission | None":
        with contextlib.suppress(OSError, ValueError, KeyError):
            data = json.loads(read_latest(files_of(sweep_dir) / "submission.json"))
            return Submission(sweep_dir, data["job_id"], data["allocations"])
        return None

    def log(self, index: int) -> Path:
        return self.dir / f"slurm-{self.job_id}{f'_{index}' * (self.allocations > 1)}.log"

    def exit_codes(self) -> dict[int, int]:
        """By index, of the allocations that have ended for good. One that was killed has left no code."""
        codes = {}
        for path in files_of(self.dir).glob("*.exit"):
            with contextlib.suppress(OSError, ValueError):  # Slurm's queue then tells whether it has ended
                codes[int(path.stem)] = int(read_latest(path))
        return codes

    def in_queue(self) -> list[commands.QueueEntry]:
        if len(ended := self.exit_codes()) == self.allocations:
            return []
        return [entry for entry in commands.look_up(self.job_id) if entry.index not in ended and self._owns(entry)]

    def _owns(self, entry: commands.QueueEntry) -> bool:
        """The id is no proof: Slurm reuses ids, each cluster has its own, and a copy of the folder holds the id too."""
        try:
            return Path(entry.script).is_absolute() and Path(entry.script).parent.samefile(files_of(self.dir))
        except OSError:
            return False

    def cancel(self) -> None:
        if not self.in_queue():
            raise LauncherError(f"Slurm's queue has no job of the sweep in {self.dir}, so nothing was cancelled.")
        marker = files_of(self.dir) / "cancelled"
        marker.touch()  # first, so that no allocation requeues itself
        try:
            commands.call("scancel", self.job_id)
        except commands.SlurmError:
            marker.unlink()
            raise


def files_of(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "slurm"


def n_jobs_file(sweep_dir: Path) -> Path:
    """Holds the number that `hydra-ddp resize` has given, as JSON, for the allocations that start later."""
    return files_of(sweep_dir) / "n_jobs"


def note_file(sweep_dir: Path, index: int, kind: str) -> Path:
    """Notes carry facts from an allocation's leader to its batch step, across requeues, and to the login node."""
    return files_of(sweep_dir) / f"{index}.{kind}"


def is_cancelled(sweep_dir: Path) -> bool:
    return (files_of(sweep_dir) / "cancelled").exists()
