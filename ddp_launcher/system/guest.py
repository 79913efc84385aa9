"""Leaving the user's process as we found it."""

import contextlib
import gc
import os
from collections.abc import Iterator
from typing import Any


def import_joblib() -> Any:
    """Its import sets a variable, which is not for the caller or the ranks."""
    before = set(os.environ)
    import joblib

    for name in set(os.environ) - before:
        del os.environ[name]
    return joblib


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Composing makes much garbage, and each full collection would walk all of torch's objects too."""
    if gc.get_freeze_count():  # the caller's own, which we could not tell from ours
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def fill_standard_descriptors() -> None:
    """After `>&-`, one of our sockets would become descriptor 1, and get whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
