"""Leaving the user's process as we found it."""

import contextlib
import gc
import os
from collections.abc import Iterator

_MOST_FROZEN_BY_PYTHON = 1000  # Python 3.12 freezes some hundred objects itself; `gc.freeze` always finds thousands


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Composing makes much garbage, and each full collection would walk torch's objects too, for some 0.2 s."""
    if gc.get_freeze_count() > _MOST_FROZEN_BY_PYTHON:  # by the app or a caller, and `unfreeze` would thaw those too
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """For the import of a large library. It makes little garbage, and looking for it takes a fifth of the time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Thawed objects join the oldest generation. Otherwise each younger one would have to walk them all first.
        with gc_frozen():
            gc.enable()


def fill_standard_descriptors() -> None:
    """After `>&-`, one of our sockets would become descriptor 1, and get whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
