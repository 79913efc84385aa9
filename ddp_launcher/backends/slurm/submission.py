"""`.ddp/slurm`: a sweep that was handed to Slurm. The login node and the allocations meet only in these files."""

import contextlib
import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.backends.slurm import commands
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.records import FORMAT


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
            data = json.loads((files_of(sweep_dir) / "submission.json").read_bytes())
            return Submission(sweep_dir, data["job_id"], data["allocations"])
        return None

    def log(self, index: int) -> Path:
        return self.dir / f"slurm-{self.job_id}{f'_{index}' * (self.allocations > 1)}.log"

    def exit_codes(self) -> dict[int, int]:
        """By index, of the allocations that have ended for good. One that was killed has left no code."""
        return {int(path.stem): int(path.read_text()) for path in files_of(self.dir).glob("*.exit")}

    def in_queue(self) -> list[commands.QueueEntry]:
        if len(ended := self.exit_codes()) == self.allocations:
            return []
        return [entry for entry in commands.look_up(self.job_id) if entry.index not in ended]

    def cancel(self) -> None:
        (files_of(self.dir) / "cancelled").touch()  # first, so that no allocation requeues itself
        commands.call("scancel", self.job_id)


def files_of(sweep_dir: Path) -> Path:
    return sweep_dir / ".ddp" / "slurm"


def note_exit(sweep_dir: Path, index: int, code: int) -> None:
    write_atomically(files_of(sweep_dir) / f"{index}.exit", str(code).encode())


def is_cancelled(sweep_dir: Path) -> bool:
    return (files_of(sweep_dir) / "cancelled").exists()
