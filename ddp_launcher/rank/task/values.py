"""A task's return value, pickled and in the forms that can be read without unpickling it.

The value is the user's and may misbehave in any way. What leaves this module is small, shallow and valid UTF-8, and
each of its numbers fits a float, so that no reader in the launcher has to guard against it.
"""

import contextlib
import json
import math
import reprlib
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from ddp_launcher.compat.torch.errors import is_device_error
from ddp_launcher.errors import JobError
from ddp_launcher.program import pickling
from ddp_launcher.protocol.node import Value
from ddp_launcher.protocol.program import Script

_LARGEST_JSON = 4096
_DEEPEST_JSON = 20
_LONGEST_TEXT = 1000
_MOST_OBJECTIVES = 8  # a vector up to this length may be the objectives of a search, so its numbers are kept


def describe_value(value: object, script: Script | None) -> Value:
    try:
        pickled = pickling.dumps(value, script)
    except Exception as error:
        if is_device_error(error):  # copying a tensor to the CPU waits for the GPU
            raise
        reason = type(error).__name__
        with contextlib.suppress(Exception):
            reason = str(error)
        raise JobError(
            f"The task's return value, a {type(value).__name__}, cannot be pickled: {reason}. "
            "Return plain data, such as a number or a dict."
        ) from None
    exact = _exact_json(value)
    return Value(pickled, short_repr(value), exact, None if exact else _approximate_json(value))


def printable(text: str, longest: int = _LONGEST_TEXT) -> str:
    """A plain `str` without lone surrogates, which no file or terminal takes. A long one loses its middle."""
    if len(text) > longest:
        text = f"{text[: longest // 2]} ... {text[-longest // 2 :]}"
    return str.encode(text, errors="backslashreplace").decode()


def fitting_float(number: int | float) -> int | float:
    """An integer that is too large for a float becomes infinity, as the result of a float's arithmetic would."""
    if abs(number) > sys.float_info.max:
        return math.inf if number > 0 else -math.inf
    return number


def short_repr(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    try:
        return printable(shortener.repr(value))
    except BaseException:
        return printable(f"<{type(value).__name__}>")


def _exact_json(value: object) -> str | None:
    budget = _LARGEST_JSON

    def is_exact(item: Any, depth: int) -> bool:
        nonlocal budget
        budget -= len(item) + 2 if type(item) is str else 8
        if budget < 0 or depth > _DEEPEST_JSON:
            return False
        if type(item) is dict:
            return all(
                type(key) is str and is_exact(key, depth) and is_exact(entry, depth + 1) for key, entry in item.items()
            )
        if type(item) is list:
            return all(is_exact(entry, depth + 1) for entry in item)
        if type(item) is str:
            return printable(item, _LARGEST_JSON) == item
        return item is None or (type(item) in (bool, int, float) and math.isfinite(fitting_float(item)))

    return json.dumps(value) if is_exact(value, 0) else None


def _approximate_json(value: object) -> str | None:
    """Tuples become lists, and one-element tensors numbers. Any other item, or one that is too large, becomes text."""
    budget = _LARGEST_JSON // 4

    def convert(item: Any, depth: int) -> Any:
        nonlocal budget
        if getattr(item, "ndim", 0) == 1 and 1 < len(item) <= _MOST_OBJECTIVES:
            item = item.tolist()
        is_container = isinstance(item, Sequence | Mapping) and not isinstance(item, str | bytes)
        if is_container and depth < _DEEPEST_JSON and len(item) <= (budget // 8 if depth else budget):
            budget -= len(item)
            if isinstance(item, Mapping):
                return {printable(str(key)): convert(entry, depth + 1) for key, entry in item.items()}
            return [convert(entry, depth + 1) for entry in item]
        if hasattr(item, "item") and math.prod(getattr(item, "shape", ())) == 1:
            item = item.item()
        if isinstance(item, int | float):
            return fitting_float(item)
        if isinstance(item, Decimal | Fraction):
            return float(item)
        if isinstance(item, str) and len(item) < 100:
            return printable(item)
        return None if item is None else short_repr(item)

    try:
        plain = convert(value, 0)
        return None if isinstance(plain, str) else json.dumps(plain)
    except BaseException:
        return None
