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
    def __init__(self, **_settings: Any) -> None:
        """Settings are read in `setup`, where an error reaches the user unwrapped."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if os.name != "posix":
            raise CompactHydraException(
                f"hydra/launcher=ddp runs on Linux and macOS, and this system is {sys.platform}. On Windows, use WSL."
            )
        # The modules are listed first, so that the list holds what the app imported and nothing of ours.
        self.tied_sweep = self._start(hydra_context, task_function, config, list(sys.modules))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        results: Sequence[JobReturn] = self.tied_sweep.launch(job_overrides, initial_job_idx)
        return results

    def _start(self, context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]) -> Any:
        from ddp_launcher.app.start import start_sweep

        return start_sweep(context, task, config, app_modules)


class DDPSlurmLauncher(DDPLauncher):
    def _start(self, context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]) -> Any:
        from ddp_launcher.app.start import start_sweep
        from ddp_launcher.app.submit import Submitter
        from ddp_launcher.backends.slurm import orders
        from ddp_launcher.settings.backends import SlurmSettings

        if orders.current is None:
            return Submitter(context, task, config, app_modules)
        return start_sweep(context, task, config, app_modules, SlurmSettings, orders.current)


class DDPRayLauncher(DDPLauncher):
    def _start(self, context: HydraContext, task: TaskFunction, config: DictConfig, app_modules: list[str]) -> Any:
        from ddp_launcher.app.start import start_sweep
        from ddp_launcher.settings.backends import RaySettings

        return start_sweep(context, task, config, app_modules, RaySettings)
