"""Hydra's own composing, without the work that it would repeat for each job.

Each file is read once, so an edit changes no later batch. Each choice of files is found and merged once: most jobs
differ only in values, which Hydra applies afterwards.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from hydra._internal import config_loader_impl
from hydra.core.config_loader import ConfigLoader
from omegaconf import DictConfig

from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.internals.config_copy import quick_copies
from ddp_launcher.system.patching import replaced

_MOST_KEPT = 128  # a merged config is 90 KB or more


class SweepLoader:
    def __init__(self, loader: ConfigLoader, master: DictConfig) -> None:
        self._loader, self._master = loader, master
        self._results: dict[Hashable, Any] = {}
        self._resolver_calls = 0
        # On Hydra 1.4, the loader's own get_sources() gives copies that composing does not use.
        sources = getattr(loader, "repository", loader).get_sources()
        self._stand_ins = [
            *((source, "load_config", _reading_once(source.load_config)) for source in sources),
            *_wrap(config_loader_impl, "create_defaults_list", self._choose_files),
            *_wrap(loader, "_compose_config_from_defaults_list", self._merge_files),
        ]

    def load(self, overrides: Sequence[str]) -> DictConfig:
        with quick_copies(), hydra_state.wrapping_custom_resolvers(self._counted), contextlib.ExitStack() as stack:
            for owner, name, stand_in in self._stand_ins:
                stack.enter_context(replaced(owner, name, stand_in))
            return self._loader.load_sweep_config(self._master, list(overrides))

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
        # A resolver that had a say, as in `- model: ${pick:}`, may answer otherwise for the next job.
        if calls == self._resolver_calls and len(self._results) < _MOST_KEPT:
            self._results[key] = result
        return result

    def _counted(self, resolver: hydra_state.Resolver) -> hydra_state.Resolver:
        def resolve(*args: Any) -> Any:
            self._resolver_calls += 1
            return resolver(*args)

        return resolve


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> list[tuple[object, str, Callable[..., Any]]]:
    """A Hydra that lacks the name composes in its own time."""
    return [(owner, name, functools.partial(wrapper, getattr(owner, name)))] if hasattr(owner, name) else []


def _reading_once(read: Callable[[str], Any]) -> Callable[..., Any]:
    remembered = functools.cache(read)
    return lambda config_path: copy.deepcopy(remembered(config_path))  # Hydra changes what it is given


def _names_files(repo: Any, key: str) -> bool:
    return bool(repo.group_exists(key) or repo.config_exists(key))


def _search_path(repo: Any) -> tuple[str, ...]:
    return tuple(source.full_path() for source in repo.get_sources())
