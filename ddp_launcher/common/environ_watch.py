"""Seeing which variables Python code reads and writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def _ignore(*_: object) -> None:
    pass


@contextmanager
def watching_environ(
    on_read: Callable[[str], None] = _ignore,
    on_walk: Callable[[], None] = _ignore,
    on_write: Callable[[str, str | None], None] = _ignore,
) -> Iterator[None]:
    """Call back on a read by name, on a walk over all variables, and before a write or deletion."""
    plain: Any = type(os.environ)
    # A walk reads every value with the key objects that it got from us; those are not reads by name.
    walked: dict[int, object] = {}

    class Watched(plain):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            if id(key) not in walked:
                on_read(os.fsdecode(key))
            return super().__getitem__(key)

        def __iter__(self) -> Iterator[Any]:
            on_walk()
            keys = list(super().__iter__())
            walked.update((id(key), key) for key in keys if len(key) > 1)  # single letters are interned
            return iter(keys)

        def __setitem__(self, key: Any, value: Any) -> None:
            on_write(os.fsdecode(key), os.fsdecode(value))
            super().__setitem__(key, value)

        def __delitem__(self, key: Any) -> None:
            on_write(os.fsdecode(key), None)
            super().__delitem__(key)

    # The class is swapped, not the object, because `from os import environ` keeps the object.
    os.environ.__class__ = os.environb.__class__ = Watched
    try:
        yield
    finally:
        os.environ.__class__ = os.environb.__class__ = plain
