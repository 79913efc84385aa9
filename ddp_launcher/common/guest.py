"""Leaving the user's process as we found it."""

import os
from typing import Any


def import_joblib() -> Any:
    """Its import sets a variable, which is not for the caller or the ranks."""
    before = set(os.environ)
    import joblib

    for name in set(os.environ) - before:
        del os.environ[name]
    return joblib


def fill_standard_descriptors() -> None:
    """After `>&-`, one of our sockets would become descriptor 1, and get whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
