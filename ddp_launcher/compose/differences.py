"""Comparing a job's config with the one that Hydra has saved for an earlier job, in that job's `.hydra` folder."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.program.configs import as_saved
from ddp_launcher.results.configs import comparable, parse_flat
from ddp_launcher.settings.keys import is_under

_UNREADABLE = (OSError, ValueError, KeyError, TypeError, yaml.YAMLError, OmegaConfBaseException)


def differing_keys(config: DictConfig, saved: Path) -> list[str]:
    """Empty if the earlier job has saved no config."""
    with contextlib.suppress(*_UNREADABLE):
        old, new = (
            parse_flat((saved / "config.yaml").read_text("utf-8")),
            parse_flat(OmegaConf.to_yaml(as_saved(config))),
        )
        return [key for key in {**new, **old} if comparable(old.get(key, ...)) != comparable(new.get(key, ...))]
    return []


def take_saved_values(config: DictConfig, keys: Sequence[str], saved: Path) -> bool:
    """Gives these keys, and config groups of these names, the earlier job's values. False if those are unknown."""
    try:
        old: Any = OmegaConf.to_container(OmegaConf.load(saved / "config.yaml"))
        with flag_override(config, ["struct", "readonly"], False):
            for key in keys:
                _take(config, old, re.split("[./]", key))
            choices = config.hydra.runtime.choices
            for group in [group for group in choices if is_under(group.partition("@")[0], keys)]:
                choices[group] = OmegaConf.load(saved / "hydra.yaml").hydra.runtime.choices.get(group)
    except _UNREADABLE:
        return False
    return True


def keys_not_in_folder_name(config: DictConfig) -> tuple[str, ...]:
    """Hydra's `exclude_keys`. Under `python`, runs that differ only in these have one folder and one checkpoint."""
    hydra = config.hydra
    listed = OmegaConf.select(hydra, "job.config.override_dirname.exclude_keys", throw_on_resolution_failure=False)
    folders = str([*hydra.run.items_ex(resolve=False), *hydra.sweep.items_ex(resolve=False)])
    in_resolver = re.findall(r"exclude_keys: *\[([^]]*)\]", folders)  # as in Hydra 1.4's `${hydra_override_dirname:}`
    return (*map(str, listed or ()), *re.findall(r"[\w./@-]+", " ".join(in_resolver)))


def _take(section: DictConfig, old: dict[str, Any], path: list[str]) -> None:
    name, *rest = path
    is_there = name in list(section)  # `in` alone says no for a key whose value is ???
    if rest and is_there and not OmegaConf.is_interpolation(section, name) and OmegaConf.is_dict(section.get(name)):
        _take(section[name], old.get(name) or {}, rest)
        if name not in old and not section[name]:  # the section has come with that key
            del section[name]
    elif name in old and not (rest and is_there):
        section[name] = old[name]
    elif is_there and not rest:
        del section[name]
