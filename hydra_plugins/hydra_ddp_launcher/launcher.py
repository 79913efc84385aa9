"""The classes that Hydra instantiates. The machinery is imported only when a sweep starts."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class DDPLauncher(Launcher):
    name = "ddp"

    def __init__(self, **_settings: Any) -> None:
        """Settings are read in `setup`, where an error reaches the user unwrapped."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if os.name != "posix":
            raise CompactHydraException(
                f"hydra/launcher=ddp runs on Linux and macOS, and this system is {sys.platform}. On Windows, use WSL."
            )
        app_modules = list(sys.modules)  # first, so that the list holds what the app imported and nothing of ours

        from ddp_launcher.app.entry import set_up

        # A `HydraSweep` of app/launch.py or, on Slurm's login node, a `SweepToSubmit` of app/submit.py.
        self.sweep = set_up(self.name, hydra_context, task_function, config, app_modules)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self.sweep.launch(job_overrides, initial_job_idx)


class DDPSlurmLauncher(DDPLauncher):
    name = "ddp_slurm"


class DDPRayLauncher(DDPLauncher):
    name = "ddp_ray"
