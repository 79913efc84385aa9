"""Hydra's and OmegaConf's process-wide state, which has to travel to the ranks."""

import copy
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from types import TracebackType
from typing import Any

import hydra.core.utils
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.basecontainer import BaseContainer

from ddp_launcher.system.private_names import require, unsupported

# Called as (root config, parent, node, resolved arguments, their text).
Resolver = Callable[..., Any]

# These resolvers give all jobs and ranks the same value or, like `${oc.env:LOCAL_RANK}`, are meant to differ.
_BUILT_IN = re.compile(r"oc\..*|hydra(_\w*override_dirname)?|now|python_version")


def check_support() -> None:
    """Call it after Hydra has registered its resolvers."""
    require("hydra-core", Singleton, "_instances")
    require("hydra-core", HydraConfig.instance(), "cfg")
    require("omegaconf", BaseContainer, "_resolvers")
    require("omegaconf", Node, "_get_full_key")
    if len(inspect.signature(resolvers().get("now", check_support), follow_wrapped=False).parameters) != 5:
        raise unsupported("omegaconf", "keeps or calls its resolvers in another way")


def singletons() -> dict[type, Any]:
    # `Singleton.set_state` would scan all plugins again in every rank, and drop what the script registered.
    return Singleton._instances


def resolvers() -> dict[str, Resolver]:
    return BaseContainer._resolvers


def has_callbacks(callbacks: object) -> bool:
    return bool(getattr(callbacks, "callbacks", True))


def sweep_callbacks(callbacks: object) -> list[Any]:
    """Of Hydra's `Callbacks`, those with an `on_multirun_end`, where they may use what they have heard of the jobs."""
    inherited = Callback.on_multirun_end
    members = getattr(callbacks, "callbacks", [])
    return [each for each in members if getattr(type(each), "on_multirun_end", inherited) is not inherited]


def split_callbacks(callbacks: Any) -> tuple[Any, Any]:
    """Two `Callbacks`: one with the `sweep_callbacks`, and one with the rest."""
    in_launcher, in_rank = copy.copy(callbacks), copy.copy(callbacks)
    in_launcher.callbacks = sweep_callbacks(callbacks)
    if in_launcher.callbacks:
        in_rank.callbacks = [each for each in callbacks.callbacks if id(each) not in map(id, in_launcher.callbacks)]
    return in_launcher, in_rank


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


@contextmanager
def symbolic_resolvers(read_variable: Callable[..., object]) -> Iterator[None]:
    """`${now:}` and custom resolvers give their own call as text, and `${oc.env:}` asks `read_variable`."""

    def symbolic(name: str) -> Resolver:
        return lambda root, parent, node, args, args_text: f"{name}{args!r}"

    before = dict(resolvers())
    resolvers().update({name: symbolic(name) for name in before if is_custom(name) or name == "now"})
    resolvers()["oc.env"] = lambda root, parent, node, args, args_text: read_variable(*args)
    try:
        yield
    finally:
        resolvers().update(before)


def describe_call(root: object, parent: object, node: Node | None, args: object, args_text: object) -> tuple[str, str]:
    """Takes a resolver's arguments. Returns the config key that it is called for, and the arguments as text."""
    return "" if node is None else node._get_full_key(None), repr(args)


@contextmanager
def without_cached_values(root: DictConfig, resolver_name: str) -> Iterator[None]:
    cache = OmegaConf.get_cache(root)
    before = cache.pop(resolver_name, {})
    try:
        yield
    finally:
        cache[resolver_name] = before


def fix_now(now: datetime) -> None:
    def resolve(root: DictConfig, parent: object, node: object, args: tuple[str], args_text: tuple[str]) -> str:
        # The cache holds the patterns that the launcher has resolved, such as the sweep folder's.
        return str(OmegaConf.get_cache(root)["now"].setdefault(args_text, now.strftime(*args)))

    resolvers()["now"] = resolve


def detach_job_return(error: Exception) -> None:
    """Hydra 1.4 attaches the job's result, which holds the exception again, so pickling would never end."""
    vars(error).pop("_hydra_job_return_handoff", None)


def pack_traceback(frames: TracebackType | None) -> object:
    """Hydra 1.4 can carry frames between processes, and expects launchers to. None on Hydra 1.3."""
    pack = getattr(hydra.core.utils, "_serialize_traceback", None)
    return pack(frames) if pack else None


def unpack_traceback(packed: object) -> TracebackType | None:
    unpack = getattr(hydra.core.utils, "_deserialize_traceback", None)
    return unpack(packed) if unpack and packed else None


def lets_errors_through() -> bool:
    """Whether `@hydra.main` lets a task's exception propagate. Otherwise it prints it, and calls sys.exit(1)."""
    return os.environ.get("HYDRA_FULL_ERROR") == "1" or sys.gettrace() is not None


def prints_errors() -> bool:
    """Whether `@hydra.main` will print an exception and exit, so that no caller can catch it."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return not lets_errors_through() and "run_and_report" in callers


@contextmanager
def current_job(config: DictConfig) -> Iterator[None]:
    """Let `${hydra:...}` see this job. `set_config` would copy the config, and make it read-only."""
    instance: Any = HydraConfig.instance()
    before, instance.cfg = instance.cfg, config
    try:
        yield
    finally:
        instance.cfg = before
