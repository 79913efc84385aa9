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
    backend_settings: str | None = None  # the name of a class in ddp_launcher.settings.backends

    def __init__(self, **_settings: Any) -> None:
        """Settings are read in `setup`, where an error reaches the user unwrapped."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if os.name != "posix":
            raise CompactHydraException(
                f"hydra/launcher=ddp runs on Linux and macOS, and this system is {sys.platform}. On Windows, use WSL."
            )
        app_modules = list(sys.modules)  # first, so that the list holds what the app imported and nothing of ours

        from ddp_launcher.app.setup import read_setup
        from ddp_launcher.settings import backends

        backend_kind = getattr(backends, self.backend_settings) if self.backend_settings else None
        self.sweep = self._start(read_setup(hydra_context, task_function, config, app_modules, backend_kind))

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        results: Sequence[JobReturn] = self.sweep.launch(job_overrides, initial_job_idx)
        return results

    def _start(self, setup: Any) -> Any:
        from ddp_launcher.app.start import start_sweep

        return start_sweep(setup)


class DDPSlurmLauncher(DDPLauncher):
    backend_settings = "SlurmSettings"

    def _start(self, setup: Any) -> Any:
        from ddp_launcher.app.submit import SweepToSubmit

        return super()._start(setup) if setup.invocation.allocation else SweepToSubmit(setup)


class DDPRayLauncher(DDPLauncher):
    backend_settings = "RaySettings"
