"""Keeping a variable's value from being guessed from the digests that a sweep stores."""

import functools
import hashlib
from collections.abc import Callable

Conceal = Callable[[str, str | None], str | None]  # from a variable's name and value, what goes into a digest

_HASHING_ROUNDS = 100_000


def concealer(salt: str) -> Conceal:
    """A variable may hold a password, so it is hashed slowly, which makes guessing it from a digest slow too.

    The folder's `salt` only says whether to do that. It stays out, so that digests can be compared across folders.
    """
    return _hash_slowly if salt else lambda name, value: value


@functools.cache
def _hash_slowly(name: str, value: str | None) -> str | None:
    if value is None:
        return None
    return hashlib.pbkdf2_hmac("sha256", value.encode(errors="surrogateescape"), name.encode(), _HASHING_ROUNDS).hex()
