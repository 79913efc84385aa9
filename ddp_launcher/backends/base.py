"""What a sweep needs from a backend, and from the scheduler's allocation that it may run in."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol

from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.matching import Configs
from ddp_launcher.history.plan import Planner
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.sweep.loop import Loop


class Backend(Protocol):
    placer: Placer[JobState]
    job_defaults: Mapping[str, Any]  # for job settings that the config leaves open
    lacking_variables: Mapping[str, str]  # the leader's variables that ranks do not inherit

    def nodes_for(self, demand: Demand) -> list[NodeInfo]:
        """The nodes that such a job is checked against before it is submitted."""

    def connect(self, loop: Loop, folder: SweepFolder) -> None:
        """From now on, add nodes to the coordinator, carry their messages, and say when one is lost."""


@dataclass(frozen=True)
class SweepEnd:
    """What the leader knows when its sweep ends. An allocation decides from this whether to run again."""

    stop_reason: StopReason | None  # None if nothing has stopped the whole sweep
    has_work_left: bool
    has_failed: bool = False


class Allocation(Protocol):
    """An allocation that runs a sweep which was submitted from a login node."""

    sweep_dir: Path
    index: int  # its place in the job array
    submitted_at: datetime
    jobs: dict[int, list[str]] | None  # its part of a grid, as overrides by job number; None if the sweeper runs here
    time_to_save_s: float  # the ranks' grace period after the batch step has warned of the time limit
    shell_setup: tuple[str, ...]  # the user's lines in the batch script

    def open_folder(self, resume: bool) -> SweepFolder: ...

    def planner(self, earlier: EarlierRuns, configs: Configs, settings: SweepSettings) -> Planner: ...

    def current_n_jobs(self, submitted: int | None) -> int | None:
        """`n_jobs` as it was submitted, unless `hydra-ddp resize` has changed it since."""

    def note_end(self, end: SweepEnd) -> None: ...

    def is_cancelled(self) -> bool:
        """Whether `hydra-ddp cancel` has told the scheduler to end the sweep."""
