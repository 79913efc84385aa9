"""What the login node leaves for its allocations, and one allocation's view of that."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.backends.slurm import submission
from ddp_launcher.backends.slurm.folder import SubmittedFolder
from ddp_launcher.program.snapshot import Snapshot
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.records import read_records
from ddp_launcher.store.sweep_folder import SweepFolder

_SAVING_SHARE = 0.8  # of the time from Slurm's warning to its limit; the rest is for ending and requeueing


@dataclass(frozen=True)
class SubmittedSweep:
    settings: SlurmSettings
    snapshot: Snapshot
    run: int  # see `JobRecord.run`
    jobs: list[dict[int, list[str]]] | None  # `Allocation.jobs` for each allocation of a grid

    def save(self, sweep_dir: Path) -> None:
        write_atomically(submission.files_of(sweep_dir) / "sweep.pkl", pickle.dumps(self))


class SlurmAllocation:
    """The allocation that this process runs in. `backends.base.Allocation` explains what a launcher uses of it."""

    def __init__(self, sweep_dir: Path) -> None:
        self.sweep_dir = sweep_dir
        self.sweep: SubmittedSweep = pickle.loads((submission.files_of(sweep_dir) / "sweep.pkl").read_bytes())
        self.index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.jobs = self.sweep.jobs[self.index] if self.sweep.jobs else None
        self.shell_setup = self.sweep.settings.setup
        self.time_limit_request = f"time-{self.index}"
        self.time_to_save_s = _SAVING_SHARE * self.sweep.settings.signal_delay_s

    def open_folder(self, resume: bool) -> SweepFolder:
        if self.jobs:
            return SubmittedFolder(str(self.sweep_dir), self.sweep.run, self.jobs)
        is_requeued = any(record.run >= self.sweep.run for record in read_records(self.sweep_dir).values())
        return SweepFolder(str(self.sweep_dir), resume or is_requeued)

    def is_cancelled(self) -> bool:
        return submission.is_cancelled(self.sweep_dir)
