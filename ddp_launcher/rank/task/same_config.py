"""The launcher composes one config for all ranks. Finding where a rank's script would give Hydra other values."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.config_store import ConfigNode
from omegaconf import DictConfig, OmegaConf

CURE = (
    "The launcher composes one config for all ranks, so let the config compute the value: "
    "${oc.decode:${oc.env:LOCAL_RANK}} gives each rank its own, also with RANK or WORLD_SIZE, and ${now:} or a custom "
    "resolver gives all ranks one name."
)
# Hydra's folders and logging, which scripts often change on the other ranks. The launcher sees to those itself.
_HYDRAS_OWN = re.compile(r"hydra[./](?!job\.env_)")


def other_overrides(differing: Iterable[str]) -> Iterator[str]:
    """Takes the overrides that only the rank, or only the launcher, has."""
    for key in sorted({override.lstrip("+~").partition("=")[0] for override in differing}):
        if not _HYDRAS_OWN.match(key):
            yield f"gives Hydra another override for {key}"


def other_stored_configs(own: dict[str, Any], launchers: dict[str, Any], config: DictConfig) -> Iterator[str]:
    """Takes two ConfigStores' contents. A dataclass's default may have been computed from the rank's variables."""
    for name, key, launchers_value in _differences(own, launchers):
        # It does no harm if the job has not chosen that config, or overrides the value.
        if any(path.endswith(key) and value == launchers_value for path, value in _leaves(config).items()):
            yield f"stores the config {name} with another {key[1:]}"


def _differences(own: dict[str, Any], launchers: dict[str, Any], group: str = "") -> Iterator[tuple[str, str, str]]:
    for name in sorted(own.keys() & launchers.keys() - {"hydra"}):
        ours, theirs = own[name], launchers[name]
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from _differences(ours, theirs, f"{group}{name}/")
        elif isinstance(ours, ConfigNode) and isinstance(theirs, ConfigNode):
            for key, value in sorted(_leaves(theirs.node).items() - _leaves(ours.node).items()):
                yield group + name.removesuffix(".yaml"), key, value


def _leaves(node: Any, path: str = "") -> dict[str, str]:
    """Each value as unresolved text, by a path such as `.model.depth`."""
    node = OmegaConf.to_container(node) if OmegaConf.is_config(node) else node
    if not isinstance(node, dict):
        return {path: str(node)}
    return {inner: text for key, item in node.items() for inner, text in _leaves(item, f"{path}.{key}").items()}
