"""Leaving the user's process as we found it."""

import contextlib
import gc
import os
from collections.abc import Iterator


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Composing makes much garbage, and each full collection would walk torch's objects too, for some 0.2 s."""
    if gc.get_freeze_count():  # the app has frozen objects itself, and `unfreeze` would thaw those too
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
