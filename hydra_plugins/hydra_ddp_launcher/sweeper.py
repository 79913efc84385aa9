"""`hydra/sweeper=ddp_optuna`: its config, and the class that Hydra instantiates."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import CompactHydraException
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class DDPOptunaSweeperConf:
    """docs/search.md explains each. The names are those of Hydra's Optuna sweeper, where it has them."""

    _target_: str = "hydra_plugins.hydra_ddp_launcher.sweeper.DDPOptunaSweeper"
    _recursive_: bool = False
    # So that a config may say `override hydra/sweeper/sampler: tpe`.
    defaults: list[Any] = field(default_factory=lambda: ["_self_", {"sampler": None}])

    params: Any = None
    n_trials: Any = 20
    direction: Any = "minimize"
    metric: Any = None
    sampler: Any = field(default_factory=lambda: {"_target_": None, "seed": None})
    pruner: Any = "none"
    seed: Any = None
    n_jobs: Any = "auto"
    timeout_s: Any = None
    max_failure_rate: Any = 1.0
    storage: Any = None
    study_name: Any = None
    custom_search_space: Any = None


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
            raise CompactHydraException(
                "hydra/sweeper=ddp_optuna needs Optuna: pip install 'hydra-ddp-launcher[optuna]'"
            )
        self._context, self._config = hydra_context, config
        self._launcher: Any = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        from ddp_launcher.search.search import search

        search(self._launcher.tied_sweep.sweep, self._context, self._config, arguments)

    def draw_example(self, arguments: list[str]) -> list[str]:
        """For `hydra/launcher=ddp_slurm`, which checks one trial before it submits the search."""
        from ddp_launcher.search.search import draw_example

        return draw_example(self._context, self._config, arguments)


_store = ConfigStore.instance()
_store.store(group="hydra/sweeper", name="ddp_optuna", node=DDPOptunaSweeperConf, provider="hydra-ddp-launcher")
if importlib.util.find_spec("hydra_plugins.hydra_optuna_sweeper") is None:  # the group is that plugin's
    for _name, _class in (("tpe", "TPESampler"), ("random", "RandomSampler"), ("nsgaii", "NSGAIISampler")):
        _node = {"_target_": f"optuna.samplers.{_class}", "seed": None}
        _store.store(group="hydra/sweeper/sampler", name=_name, node=_node, provider="hydra-ddp-launcher")
