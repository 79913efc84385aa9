"""`hydra/sweeper=ddp_optuna`: the class that Hydra instantiates."""

import importlib.util
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class DDPOptunaSweeper(Sweeper):
    def __init__(self, **_settings: Any) -> None:
        """Settings are read in `sweep`, where an error reaches the user unwrapped."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        if not str(config.hydra.launcher._target_).startswith("hydra_plugins.hydra_ddp_launcher."):
            raise CompactHydraException(
                "hydra/sweeper=ddp_optuna needs hydra/launcher=ddp, which tells it when a slot is free. "
                "With another launcher, use hydra/sweeper=optuna."
            )
        if importlib.util.find_spec("optuna") is None:
            raise CompactHydraException("hydra/sweeper=ddp_optuna needs Optuna: pip install optuna")
        self._context, self._config = hydra_context, config
        # This calls `DDPLauncher.setup`, which starts the sweep and keeps it in `DDPLauncher.sweep`.
        self._launcher: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        from ddp_launcher.app.search import run_search

        run_search(self._launcher.sweep.runner, self._context, self._config, arguments)

    def draw_examples(self, arguments: list[str]) -> list[list[str]]:
        """For `hydra/launcher=ddp_slurm`, which checks a trial of each cell before it submits the search."""
        from ddp_launcher.app.search import draw_examples

        return draw_examples(self._context, self._config, arguments)

    def preview(self, planner: Any, arguments: list[str]) -> list[Any]:
        """For `hydra.launcher.dry_run`."""
        from ddp_launcher.app.search import preview_search

        return preview_search(planner, self._context, self._config, arguments)
