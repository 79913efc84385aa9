"""Replacing another library's function for a while."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """`unittest.mock.patch.object` does this too, but its import brings asyncio into every rank."""
    before = vars(owner).get(name)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if before is None:  # the attribute was inherited, from the object's class or a base class
            delattr(owner, name)
        else:
            setattr(owner, name, before)
