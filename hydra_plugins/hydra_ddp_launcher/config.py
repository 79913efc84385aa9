"""Registers `hydra/launcher=ddp`, `ddp_slurm` and `ddp_ray`, and `hydra/sweeper=ddp_optuna`.

Every Hydra app imports this module, and building the four configs takes some 15 ms. So each is built only when
Hydra loads it, from the settings that `ddp_launcher.settings` declares.
"""

import importlib.util
from typing import Any

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import OmegaConf

_PROVIDER = "hydra-ddp-launcher"


def __getattr__(name: str) -> Any:
    """The config classes, such as `DDPLauncherConf`, are imported on first use."""
    if not name.endswith("Conf"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ddp_launcher.compat.hydra import old_targets
    from ddp_launcher.settings import configs

    old_targets.install()
    return getattr(configs, name)


class _LazyConfigNode(ConfigNode):
    def __init__(self, group: str, name: str, class_name: str) -> None:
        self.group, self.name, self.package, self.provider = group, name, None, _PROVIDER
        self._class_name = class_name

    def __getattr__(self, name: str) -> Any:
        """Not a property, since Hydra assigns to `node` in the copy that it loads."""
        if name != "node":
            raise AttributeError(name)
        node = OmegaConf.structured(__getattr__(self._class_name))
        if self._class_name == "DDPLauncherConf":
            # `hydra-ddp run` merges configs with Slurm's settings into this one, so we check the keys ourselves.
            OmegaConf.set_struct(node, False)
        return node


def _store_lazily(kind: str, name: str, class_name: str) -> None:
    """`ConfigStore.store` would build the config at once."""
    group = ConfigStore.instance().repo.setdefault("hydra", {}).setdefault(kind, {})
    group[f"{name}.yaml"] = _LazyConfigNode(f"hydra/{kind}", f"{name}.yaml", class_name)


_store_lazily("launcher", "ddp", "DDPLauncherConf")
_store_lazily("launcher", "ddp_slurm", "DDPSlurmLauncherConf")
_store_lazily("launcher", "ddp_ray", "DDPRayLauncherConf")
_store_lazily("sweeper", "ddp_optuna", "DDPOptunaSweeperConf")

# Hydra's Optuna plugin owns this group, if it is installed.
if importlib.util.find_spec("hydra_plugins.hydra_optuna_sweeper") is None:
    for _name, _class in (("tpe", "TPE"), ("random", "Random"), ("nsgaii", "NSGAII"), ("cmaes", "CmaEs")):
        _node = {"_target_": f"optuna.samplers.{_class}Sampler", "seed": None}
        ConfigStore.instance().store(group="hydra/sweeper/sampler", name=_name, node=_node, provider=_PROVIDER)
