"""A task's return value in the forms that can be read without unpickling it."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

from ddp_launcher.errors import JobError
from ddp_launcher.program import pickling
from ddp_launcher.protocol.node import Value
from ddp_launcher.protocol.program import Script

_LARGEST_JSON = 4096


def describe_value(value: object, script: Script | None) -> Value:
    try:
        pickled = pickling.dumps(value, script)
    except Exception as error:
        raise JobError(
            f"The task's return value, a {type(value).__name__}, cannot be pickled: {error}. "
            "Return plain data, such as a number or a dict."
        ) from None
    exact = _json(value)
    return Value(pickled, _text(value), exact, None if exact else _plain(value))


def _text(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 100
    return shortener.repr(value)


def _json(value: object) -> str | None:
    budget = _LARGEST_JSON

    def is_exact(item: Any) -> bool:
        nonlocal budget
        budget -= len(item) + 2 if type(item) is str else 8
        if budget < 0:
            return False
        if type(item) is dict:
            return all(type(key) is str and is_exact(key) and is_exact(entry) for key, entry in item.items())
        if type(item) is list:
            return all(map(is_exact, item))
        return item is None or type(item) in (bool, int, float, str)

    try:
        return json.dumps(value, allow_nan=False) if is_exact(value) else None
    except ValueError:
        return None


def _plain(value: object) -> str | None:
    """Tuples become lists, one-element tensors numbers, and what is left in a container, or is too large, its text."""
    budget = _LARGEST_JSON // 4

    def convert(item: Any) -> Any:
        nonlocal budget
        is_large = isinstance(item, Mapping | list | tuple) and len(item) > (budget if item is value else budget // 8)
        if isinstance(item, Mapping | list | tuple) and not is_large:
            budget -= len(item)
            if isinstance(item, Mapping):
                return {str(key): convert(entry) for key, entry in item.items()}
            return [convert(entry) for entry in item]
        if hasattr(item, "item") and math.prod(getattr(item, "shape", ())) == 1:
            item = item.item()
        is_plain = item is None or isinstance(item, int | float) or (isinstance(item, str) and len(item) < 100)
        return item if is_plain else _text(item)

    try:
        plain = convert(value)
        return None if isinstance(plain, str) else json.dumps(plain)
    except Exception:  # the value is the user's, and may fail in any way
        return None
