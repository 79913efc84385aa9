"""Hydra's process-wide state. Private names for it are used here and nowhere else."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from omegaconf import DictConfig, Node
from omegaconf.basecontainer import BaseContainer

# Called as (root config, parent, node, resolved arguments, their text).
Resolver = Callable[..., Any]

# These answer alike for all jobs and ranks or, like `${oc.env:LOCAL_RANK}`, are meant to differ.
_BUILT_IN = re.compile(r"oc\..*|hydra(_\w*override_dirname)?|now|python_version")


def singletons() -> dict[type, Any]:
    # `Singleton.set_state` would scan all plugins again in every rank, and drop what the script registered.
    return Singleton._instances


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


@contextmanager
def current_job(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` see this job. `set_config` would copy the config, and make it read-only."""
    instance: Any = HydraConfig.instance()
    before, instance.cfg = instance.cfg, config
    try:
        yield
    finally:
        instance.cfg = before
