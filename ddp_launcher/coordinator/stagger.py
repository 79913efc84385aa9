"""Keeping job starts `stagger_s` apart."""

import math
import threading
import time
from collections.abc import Callable

from ddp_launcher.protocol import Start


class Stagger:
    def __init__(self, gap_s: float) -> None:
        self._gap_s = gap_s
        self._booking, self._starting = threading.Lock(), threading.Lock()
        self._next_free = self._last_start = -math.inf

    def book(self) -> float:
        """A start time on the monotonic clock. The attempt waits for it by itself, and can be stopped meanwhile."""
        with self._booking:
            start = max(time.monotonic(), self._next_free)
            self._next_free = start + self._gap_s
            return start

    def in_turn(self, start: Callable[[], Start | None]) -> Start | None:
        """For a start whose time has come: the one before it may have been a little late."""
        with self._starting:
            time.sleep(max(0, self._last_start + self._gap_s - time.monotonic()))
            if started := start():
                self._last_start = time.monotonic()
            return started
