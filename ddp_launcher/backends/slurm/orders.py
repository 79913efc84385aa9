"""What the login node leaves for its allocations, and an allocation's own part of that."""

import os
import pickle
from dataclasses import dataclass
from pathlib import Path

from ddp_launcher.program.snapshot import Snapshot
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.store.files import write_atomically
from ddp_launcher.store.submission import files_of

Share = dict[int, list[str]]  # overrides by job


@dataclass(frozen=True)
class Orders:
    settings: SlurmSettings
    snapshot: Snapshot
    run: int  # see `JobRecord.run`
    shares: list[Share] | None  # for each allocation; None if the sweeper runs inside the only one

    def save(self, sweep_dir: Path) -> None:
        write_atomically(files_of(sweep_dir) / "orders.pkl", pickle.dumps(self))


class Allocation:
    """The one that this process runs in."""

    def __init__(self, sweep_dir: Path) -> None:
        self.dir = sweep_dir
        self.orders: Orders = pickle.loads((files_of(sweep_dir) / "orders.pkl").read_bytes())
        self.index = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self.share = self.orders.shares[self.index] if self.orders.shares else None
        self.time_is_up = f"time-{self.index}"  # the name of a request, from the batch step to the leader


current: Allocation | None = None  # in the launchers that its srun has started
