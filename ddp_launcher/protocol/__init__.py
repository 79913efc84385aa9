"""What our processes tell each other: one module for each link, with one union of messages for each direction.

User objects travel as bytes inside these messages, so that only ranks and the leader unpickle them.
"""

from typing import NoReturn


def assert_never(message: NoReturn) -> NoReturn:
    """End a `match` with this, and mypy names each message that has no case. `typing` has it from Python 3.11."""
    raise AssertionError(f"Unexpected message: {message!r}")
