"""The structured configs that Hydra composes, derived from the declared settings.

Every field is `Any`, because the settings' own parsers check the values and say what would work.
"""

import copy
import functools
from dataclasses import field, fields, make_dataclass
from typing import Any

from ddp_launcher.settings.backends import RaySettings, SlurmSettings
from ddp_launcher.settings.schema import JobSettings, SweepSettings
from ddp_launcher.settings.search import SearchSettings

_PLUGIN = "hydra_plugins.hydra_ddp_launcher"


def _defaults(*kinds: type) -> dict[str, Any]:
    entries: list[tuple[str, Any]] = []
    for each in (each for kind in kinds for each in fields(kind)):
        names, before = [name for name, _ in entries], each.metadata["before"]
        entries.insert(names.index(before) if before else len(names), (each.name, each.metadata["in_config"]))
    return dict(entries)


def _config_class(name: str, target: str, defaults: dict[str, Any], *bases: type) -> type:
    entries = [
        (key, Any, field(default_factory=functools.partial(copy.deepcopy, value))) for key, value in defaults.items()
    ]
    kind = make_dataclass(name, [("_target_", Any, field(default=f"{_PLUGIN}.{target}")), *entries], bases=bases)
    kind.__module__ = __name__  # a pickled config refers to its class by module and name
    return kind


DDPLauncherConf = _config_class("DDPLauncherConf", "launcher.DDPLauncher", _defaults(SweepSettings, JobSettings))
DDPSlurmLauncherConf = _config_class(
    "DDPSlurmLauncherConf", "launcher.DDPSlurmLauncher", _defaults(SlurmSettings), DDPLauncherConf
)
DDPRayLauncherConf = _config_class(
    "DDPRayLauncherConf",
    "launcher.DDPRayLauncher",
    {"devices_per_rank": None, "nodes_per_job": 1, **_defaults(RaySettings)},  # two defaults differ on Ray
    DDPLauncherConf,
)
DDPOptunaSweeperConf = _config_class(
    "DDPOptunaSweeperConf",
    "sweeper.DDPOptunaSweeper",
    # The defaults list lets a config say `override hydra/sweeper/sampler: tpe`.
    {"_recursive_": False, "defaults": ["_self_", {"sampler": None}], **_defaults(SearchSettings)},
)
