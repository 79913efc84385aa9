"""Hydra's configs and process-wide state. Private names for that state are used here and nowhere else."""

import pickle
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from omegaconf import DictConfig, Node, flag_override
from omegaconf.basecontainer import BaseContainer

from ddp_launcher.common import pickling
from ddp_launcher.records.messages import Script

# Called as (root config, parent, node, resolved arguments, their text).
Resolver = Callable[..., Any]

# These answer alike for all jobs and ranks or, like `${oc.env:LOCAL_RANK}`, are meant to differ.
_BUILT_IN = re.compile(r"oc\..*|hydra(_.*)?|now|python_version")


class _LazySingletons(dict[type, Any]):
    """Few tasks use the ConfigStore, and unpickling it would be a tenth of a short job."""

    def __getitem__(self, kind: type) -> Any:
        if isinstance(instance := super().__getitem__(kind), bytes):
            instance = self[kind] = pickle.loads(instance)
        return instance


def singletons() -> dict[type, Any]:
    return {kind: Singleton._instances[kind] for kind in list(Singleton._instances)}


def restore_singletons(pickled: dict[type, bytes]) -> None:
    # `Singleton.set_state` would scan all plugins again in every rank, and drop what the script registered.
    Singleton._instances = _LazySingletons({**Singleton._instances, **pickled})


def resolvers() -> dict[str, Resolver]:
    return BaseContainer._resolvers


def is_custom(resolver_name: str) -> bool:
    return not _BUILT_IN.fullmatch(resolver_name)


@contextmanager
def wrapping_custom_resolvers(wrap: Callable[[Resolver], Resolver]) -> Iterator[None]:
    before = {name: resolver for name, resolver in resolvers().items() if is_custom(name)}
    resolvers().update({name: wrap(resolver) for name, resolver in before.items()})
    try:
        yield
    finally:
        resolvers().update(before)


def key_of(node: Node | None) -> str:
    return "" if node is None else node._get_full_key(None)


def as_literal(value: Any) -> Any:
    """Escape resolved text, so that a config gives it back as it is."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value)
    return value


@contextmanager
def current_job(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` see this job. `set_config` would copy the config, and make it read-only."""
    instance: Any = HydraConfig.instance()
    before, instance.cfg = instance.cfg, config
    try:
        yield
    finally:
        instance.cfg = before


def pack(config: DictConfig, script: Script | None) -> bytes:
    """A job's config is 3 KB so, and 90 KB as objects."""
    return zlib.compress(pickling.dumps(config, script), 1)


def unpack(packed: bytes) -> DictConfig:
    config: DictConfig = pickle.loads(zlib.decompress(packed))
    return config


def drop_hydra_node(config: DictConfig) -> DictConfig:
    """Makes it the config that the task gets."""
    with flag_override(config, ["readonly", "struct"], False):
        del config["hydra"]
    return config


def changes_directory(config: DictConfig) -> bool:
    """Unset, `hydra.job.chdir` means yes for an app that asks for Hydra 1.1's behaviour."""
    chdir = config.hydra.job.chdir
    return bool(chdir) if chdir is not None else str(config.hydra.runtime.get("version_base")) == "1.1"
