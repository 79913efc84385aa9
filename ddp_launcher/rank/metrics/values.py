"""Checking the arguments of `log_metrics`, and turning them into plain numbers."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

from ddp_launcher.rank.task.values import fitting_float, printable, short_repr

_OWN_KEYS = ("step", "_attempt", "_time", "_source", "_counted")  # of a line in the metrics file
LARGEST_STEP = 2**53  # beyond it, neither a float nor the report page tells steps apart


def checked(metrics: Mapping[str, Any]) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TypeError(f"log_metrics takes a dict such as {{'loss': 0.3}}, and got a {type(metrics).__name__}.")
    return {name_of(name): number(name, value) for name, value in metrics.items()}


@functools.lru_cache(maxsize=4096, typed=True)
def name_of(key: object) -> str:
    name = printable(str(key))
    return f"{name}_" if name in _OWN_KEYS else name


def number(name: object, value: Any) -> float:
    """A RuntimeError is passed on: `item` waits for the GPU, and so raises the error of any kernel that has failed."""
    try:
        if isinstance(value, str | bytes) or math.prod(getattr(value, "shape", ())) != 1:
            raise TypeError
        number = value.item() if hasattr(value, "item") else value
        return fitting_float(number) if type(number) is int else float(number)
    except (TypeError, ValueError):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        raise TypeError(
            f"log_metrics: {name!r} is a {type(value).__name__}{shape}. Use a number or a tensor with one element."
        ) from None


def checked_step(step: Any) -> int | None:
    if step is None:
        return None
    try:
        whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        whole = -1
    if not 0 <= whole <= LARGEST_STEP:
        raise ValueError(f"log_metrics: step={short_repr(step)} is not valid. Use a whole number from 0 to 2**53.")
    return whole
