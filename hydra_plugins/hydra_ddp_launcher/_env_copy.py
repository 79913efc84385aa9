"""A short error for an unset name in `hydra.job.env_copy`.

Hydra raises a bare KeyError while it composes, before any launcher exists, so this has to be put in place
at discovery. It acts only on that error, and only in a config that chose this launcher.
"""

import functools
import os
import traceback
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.errors import ConfigCompositionException
from omegaconf import DictConfig, OmegaConf


def explain_unset_env_copy() -> None:
    compose = getattr(ConfigLoaderImpl, "_load_configuration_impl", None)
    # Hydra may execute a plugin's modules more than once.
    if compose is None or hasattr(compose, "explains_env_copy"):
        return

    @functools.wraps(compose)
    def explaining(*args: Any, **kwargs: Any) -> Any:
        try:
            return compose(*args, **kwargs)
        except KeyError as error:
            if name := _unset_name(error):
                raise ConfigCompositionException(
                    f"hydra.job.env_copy names {name}, which is not set. "
                    f"Export {name}, or give it a value in hydra.job.env_set."
                ) from None
            raise

    explaining.explains_env_copy = True  # type: ignore[attr-defined]
    ConfigLoaderImpl._load_configuration_impl = explaining  # type: ignore[method-assign]


def _unset_name(error: KeyError) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        config = frame.f_locals.get("cfg")
        if not isinstance(config, DictConfig):
            continue
        if str(OmegaConf.select(config, "hydra.launcher._target_")).startswith(__package__):
            for name in config.hydra.job.env_copy:
                if name not in os.environ and error.args == (name,):
                    return str(name)
    return None
