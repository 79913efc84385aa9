"""Hydra 1.4 can restrict what logging and `instantiate` may call."""

import contextlib
from typing import Any

import hydra.utils
from hydra.types import HydraContext


def execution_whitelist(context: HydraContext) -> Any:
    """`run_job` enters this context on rank 0, and the other ranks have to do the same."""
    allowed = getattr(context, "execution_whitelist", None)
    if allowed is None:
        return contextlib.nullcontext()
    return hydra.utils.execution_whitelist(allowed, reset=True)  # type: ignore[attr-defined,unused-ignore]
