"""The parts of a `HydraContext` that a rank has to apply or replace by itself."""

import contextlib
from typing import Any

import hydra.utils
from hydra.types import HydraContext


def execution_whitelist(context: HydraContext) -> Any:
    """Hydra 1.4 can restrict what logging and `instantiate` may call. `run_job` enters this context on rank 0."""
    allowed = getattr(context, "execution_whitelist", None)
    if allowed is None:
        return contextlib.nullcontext()
    return hydra.utils.execution_whitelist(allowed, reset=True)  # type: ignore[attr-defined,unused-ignore]


def replace_callbacks(context: HydraContext, stand_in: Any) -> None:
    """`run_job` only calls `on_job_start` and `on_job_end`, so the stand-in need not be of Hydra's private class."""
    context.callbacks = stand_in
