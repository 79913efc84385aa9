"""Warnings about what a rank has found. The sweep shows each text once, so none names its job."""

import os
from collections.abc import Iterator
from typing import Any

from hydra.core.config_store import ConfigNode
from omegaconf import OmegaConf

CURE = "Move that into the task or to the top level, or use `hydra-ddp run` or hydra.launcher.run_in_ranks=script."
TRAINED_ALONE = (
    "A job's ranks formed a process group and did not train in it, so each trained a model of its own. The usual "
    "causes: a model that is not wrapped in DistributedDataParallel; Accelerator() on the CPU without cpu=True; "
    "transformers' Trainer without use_cpu=True."
)
PER_RANK_VALUES = "Jobs get the launcher's. In the config, ${oc.env:LOCAL_RANK} or WORLD_SIZE gives a rank's own."


def other_stored_configs(own: dict[str, Any], launchers: dict[str, Any], group: str = "") -> Iterator[str]:
    """Takes two ConfigStores' contents. A dataclass's default may have been computed from the rank's variables."""
    for name in sorted(own.keys() & launchers.keys() - {"hydra"}):
        ours, theirs = own[name], launchers[name]
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from other_stored_configs(ours, theirs, f"{group}{name}/")
        elif isinstance(ours, ConfigNode) and isinstance(theirs, ConfigNode) and _text(ours) != _text(theirs):
            yield (
                f"The script stores the config {group}{os.path.splitext(name)[0]} with other values in a rank than in "
                f"the launcher. {PER_RANK_VALUES}"
            )


def _text(stored: ConfigNode) -> str:
    return str(OmegaConf.to_container(stored.node))
