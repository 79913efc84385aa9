"""The features that a job can do without. One that does not work here is switched off, and the sweep says so once."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum


class Extra(Enum):
    """The values are the names that users see."""

    WARM_START = "warm start"
    STACKS = "stacks"
    HANG_WATCH = "hang watch"
    FILE_CHECKS = "file checks"
    COLLECTED_METRICS = "collected metrics"
    MEMORY = "memory figures"
    GPU_FIGURES = "GPU figures"

    @property
    def heading(self) -> str:
        """The start of the log's line, which `hydra-ddp doctor` looks for."""
        return f"Going on without {self.value}: "


@dataclass(frozen=True)
class ExtraOff:
    """From a rank or a helper process to the coordinator."""

    extra: Extra
    reason: str

    @staticmethod
    def after(extra: Extra, error: Exception) -> "ExtraOff":
        return ExtraOff(extra, " ".join(f"{type(error).__name__}: {error}".split()))

    def __str__(self) -> str:
        return self.extra.heading + self.reason


@contextlib.contextmanager
def off_on_error(extra: Extra, send: Callable[[ExtraOff], object]) -> Iterator[None]:
    """An error ends the block, and is reported instead of raised."""
    try:
        yield
    except Exception as error:
        send(ExtraOff.after(extra, error))
