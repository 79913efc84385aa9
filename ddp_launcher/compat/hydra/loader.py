"""Hydra's own composing, without the work that it would repeat for each job.

Each file is read once, so an edit changes no later job. Most jobs differ only in values, which Hydra applies last, so
the defaults list of each choice of config groups is computed and merged once. Together these take composing a job
from 78 ms to 8 ms; without the cached defaults list it is 23 ms, and without the cached merge 32 ms.
"""

import contextlib
import copy
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.config_loader import ConfigLoader
from hydra.errors import ConfigCompositionException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.config_copy import quick_copies
from ddp_launcher.compat.patching import replaced

log = logging.getLogger(__name__)

_MOST_KEPT = 128  # a merged config is 90 KB or more


class SweepLoader:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._files: dict[Hashable, Any] = {}
        self._results: dict[Hashable, Any] = {}
        self._resolver_calls = 0
        self._takes_short_cuts = True
        self._is_verified = False
        self.is_group = functools.cache(lambda name: bool(loader.get_group_options(name)))

    def load(self, overrides: Sequence[str]) -> DictConfig:
        if not self._takes_short_cuts:
            return self._load_plainly(overrides)
        with contextlib.suppress(Exception):  # if the job is at fault, Hydra's own way raises the error again
            return self._load_quickly(overrides)
        config = self._load_plainly(overrides)
        self._give_up_short_cuts()
        return config

    def verify(self, overrides: Sequence[str]) -> bool:
        """The first call compares both ways of composing. False if they differ: compose that job again."""
        if self._is_verified or not self._takes_short_cuts:
            return True
        self._is_verified = True
        if _describe(self.load(overrides)) != _describe(self._load_plainly(overrides)):
            self._give_up_short_cuts()
        return self._takes_short_cuts

    def _give_up_short_cuts(self) -> None:
        self._takes_short_cuts = False
        log.warning(
            f"Composing each job in full, since the short cuts gave another result with Hydra {hydra.__version__}. "
            "That is slower, and an edit to a config file reaches the jobs that are composed after it."
        )

    def _load_plainly(self, overrides: Sequence[str]) -> DictConfig:
        try:
            return self._loader.load_sweep_config(self._master, list(overrides))
        except ConfigCompositionException:
            if not OmegaConf.select(self._master, "hydra.sweeper.for_each"):
                raise
        # Hydra 1.4 lets no job change the sweeper's settings, and a cell's config group may bring its own space.
        master, own = copy.deepcopy(self._master), load_before_sweep(self._loader, self._master, overrides)
        with flag_override(master.hydra, ["readonly", "struct"], False):
            del master.hydra["sweeper"]
            master.hydra.sweeper = own.hydra.sweeper
        return self._loader.load_sweep_config(master, list(overrides))

    def _load_quickly(self, overrides: Sequence[str]) -> DictConfig:
        # Hydra makes new source objects for each job if `hydra.searchpath` is set, so their classes are patched.
        caches: list[tuple[object, str, Callable[..., Any]]] = [
            *((kind, "load_config", self._read_file) for kind in SourcesRegistry.instance().types.values()),
            (sys.modules[type(self._loader).__module__], "create_defaults_list", self._choose_files),
            (self._loader, "_compose_config_from_defaults_list", self._merge_files),
        ]
        with quick_copies(), hydra_state.wrapping_custom_resolvers(self._counted), contextlib.ExitStack() as stack:
            for owner, name, cache in caches:
                stack.enter_context(replaced(owner, name, _around(getattr(owner, name), cache)))
            return self._load_plainly(overrides)

    def _read_file(self, read: Callable[..., Any], source: ConfigSource, config_path: str) -> Any:
        key = source.provider, source.full_path(), config_path
        if key not in self._files:
            self._files[key] = read(source, config_path)
        return copy.deepcopy(self._files[key])  # Hydra changes what it is given

    def _choose_files(self, choose: Callable[..., Any], *, repo: Any, overrides_list: list[Any], **options: Any) -> Any:
        choices = [override for override in overrides_list if _names_files(repo, override.key_or_group)]
        key = "choice", _search_path(repo), tuple(choice.input_line for choice in choices), tuple(options.items())
        chosen = self._once(key, lambda: choose(repo=repo, overrides_list=choices, **options))
        # `model={depth:3}` names a group, and sets values all the same.
        used_up = {choice.input_line for choice in choices} - {value.input_line for value in chosen.config_overrides}
        values = [override for override in overrides_list if override.input_line not in used_up]
        return dataclasses.replace(chosen, config_overrides=values)

    def _merge_files(self, merge: Callable[..., Any], *, defaults: list[Any], repo: Any) -> Any:
        key = "merge", _search_path(repo), tuple(tuple(vars(default).values()) for default in defaults)
        return copy.deepcopy(self._once(key, lambda: merge(defaults=defaults, repo=repo)))

    def _once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        if key in self._results:
            return self._results[key]
        calls = self._resolver_calls
        result = work()
        # If a custom resolver ran, as in `- model: ${pick:}`, it may answer differently for the next job.
        if calls == self._resolver_calls and len(self._results) < _MOST_KEPT:
            self._results[key] = result
        return result

    def _counted(self, resolver: hydra_state.Resolver) -> hydra_state.Resolver:
        def resolve(*args: Any) -> Any:
            self._resolver_calls += 1
            return resolver(*args)

        return resolve


def load_before_sweep(
    loader: ConfigLoader, master: DictConfig, overrides: Sequence[str], without: Callable[[str], bool] = lambda _: False
) -> DictConfig:
    """The sweep's config if the command had these overrides, and of its `hydra.` ones none that `without` picks."""
    lines = [line for line in master.hydra.overrides.hydra if not without(line)]
    config = loader.load_configuration(master.hydra.job.config_name, [*lines, *overrides], RunMode.MULTIRUN)
    OmegaConf.copy_cache(from_config=master, to_config=config)
    return config


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike a `functools.partial`, a function in a class gets `self`."""
    return lambda *args, **options: wrapper(original, *args, **options)


def _describe(config: DictConfig) -> str:
    """As text, in which nan equals nan, and the order of keys counts."""
    return repr([OmegaConf.to_container(config), OmegaConf.get_type(config), OmegaConf.is_struct(config)])


def _names_files(repo: Any, key: str) -> bool:
    return bool(repo.group_exists(key) or repo.config_exists(key))


def _search_path(repo: Any) -> tuple[str, ...]:
    return tuple(source.full_path() for source in repo.get_sources())
