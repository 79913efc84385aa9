"""Between a joblib worker and the supervisor of its attempt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Started:
    pids: list[int]
