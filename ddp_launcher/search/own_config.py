"""The values that the user's config has for the tuned keys, which is where `sampler=prior` begins."""

import functools
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.search.overrides import as_text
from ddp_launcher.settings.keys import key_of


class OwnValues:
    def __init__(self, compose: Callable[[], DictConfig]) -> None:
        """`compose` gives the config with the search's fixed overrides. It is called only if a value is needed."""
        self._compose = functools.cache(compose)

    def __getitem__(self, name: str) -> Any:
        """Takes a name as Optuna has it. Raises KeyError if the config has no value there."""
        config, key, absent = self._compose(), key_of(name), object()
        if (option := config.hydra.runtime.choices.get(key)) is not None:
            return option
        with hydra_state.current_job(config):
            value = OmegaConf.select(config, key, default=absent, throw_on_resolution_failure=False)
            if value is absent:
                raise KeyError(name)
            # Among the choices of a sweep, a list or a dict is text.
            is_nested = OmegaConf.is_config(value)
            return as_text(OmegaConf.to_container(value), strict=False) if is_nested else value
