"""Seeing which variables Python code reads and writes."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def watching_environ(
    on_write: Callable[[str, str | None], None],
    on_read: Callable[[str], None] | None = None,
    on_walk: Callable[[], None] | None = None,
) -> Iterator[None]:
    """Call back before a write or deletion, on a read by name, and on a walk over all variables."""
    plain: Any = type(os.environ)
    # Code that iterates reads each value with the very key object that it got. Such a read is not a read by name.
    walked: dict[int, object] = {}

    class Watched(plain):  # type: ignore[misc]
        def __setitem__(self, key: Any, value: Any) -> None:
            if isinstance(value, str | bytes):  # anything else gets Python's own error
                on_write(os.fsdecode(key), os.fsdecode(value))
            super().__setitem__(key, value)

        def __delitem__(self, key: Any) -> None:
            on_write(os.fsdecode(key), None)
            super().__delitem__(key)

    def read(environ: Any, key: Any) -> Any:
        if on_read and id(key) not in walked:
            on_read(os.fsdecode(key))
        return plain.__getitem__(environ, key)

    def walk(environ: Any) -> Iterator[Any]:
        if on_walk:
            on_walk()
        keys = list(plain.__iter__(environ))
        walked.update((id(key), key) for key in keys if len(key) > 1)  # single letters are interned
        return iter(keys)

    if on_read or on_walk:
        Watched.__getitem__, Watched.__iter__ = read, walk
    # The class is swapped, not the object, because `from os import environ` keeps the object.
    as_text, as_bytes = os.environ, os.environb  # a script may put something else under these names meanwhile
    as_text.__class__ = as_bytes.__class__ = Watched
    try:
        yield
    finally:
        as_text.__class__ = as_bytes.__class__ = plain
