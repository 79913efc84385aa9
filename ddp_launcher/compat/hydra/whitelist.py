"""Hydra 1.4 can restrict what logging and `instantiate` may call."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import hydra.utils
from hydra.types import HydraContext
from omegaconf import ListConfig


def execution_whitelist(context: HydraContext) -> Any:
    """`run_job` enters this context on rank 0, and the other ranks have to do the same."""
    allowed = getattr(context, "execution_whitelist", None)
    if allowed is None:
        return contextlib.nullcontext()
    return hydra.utils.execution_whitelist(allowed, reset=True)  # type: ignore[attr-defined,unused-ignore]


def instantiate_allowing(modules: Sequence[str], config: Any, **options: Any) -> Any:
    """`instantiate`, with a whitelist if all targets are in `modules`. Other targets are left to the user's.

    Hydra 1.4 warns of a call without a whitelist, and refuses the targets that the user's own whitelist lacks.
    """
    prefixes = tuple(f"{module}." for module in modules)
    if hasattr(hydra.utils, "execution_whitelist") and all(each.startswith(prefixes) for each in _targets(config)):
        options["_execution_whitelist_"] = [f"{prefix}*" for prefix in prefixes]
    return hydra.utils.instantiate(config, **options)


def _targets(config: Any) -> Iterator[str]:
    if isinstance(config, Mapping):
        yield from [str(config["_target_"])] if "_target_" in config else []
        config = list(config.values())
    if isinstance(config, list | ListConfig):
        for item in config:
            yield from _targets(item)
