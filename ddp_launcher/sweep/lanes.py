"""Making calls in the background: in order within one lane, and side by side across lanes."""

import threading
from collections import deque
from collections.abc import Callable, Hashable

from ddp_launcher.system.threads import Background, start_thread


class Lanes:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self._calls: dict[Hashable, deque[Callable[[], object]]] = {}
        self._busy: set[Hashable] = set()  # the lanes that a thread is working on
        self._changed = threading.Condition()
        self._shared_thread = Background(on_error)

    def add(self, lane: Hashable, call: Callable[[], object], *, is_urgent: bool = True) -> None:
        """An urgent call gets a thread at once. The others share one, since thousands may come together."""
        with self._changed:
            self._calls.setdefault(lane, deque()).append(call)
        if not is_urgent:
            self._shared_thread.call(self._work_off_if_free, lane)
        elif self._claim(lane):
            try:
                start_thread(self._work_off, lane)
            except RuntimeError:  # `ulimit -u` allows no further thread
                self._shared_thread.call(self._work_off, lane)

    def close(self) -> None:
        """Waits for all calls."""
        self._shared_thread.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def _claim(self, lane: Hashable) -> bool:
        with self._changed:
            is_free = lane in self._calls and lane not in self._busy
            if is_free:
                self._busy.add(lane)
            return is_free

    def _work_off_if_free(self, lane: Hashable) -> None:
        if self._claim(lane):
            self._work_off(lane)

    def _work_off(self, lane: Hashable) -> None:
        while call := self._next_call(lane):
            try:
                call()
            except Exception as error:
                self._on_error(error)

    def _next_call(self, lane: Hashable) -> Callable[[], object] | None:
        with self._changed:
            if self._calls[lane]:
                return self._calls[lane].popleft()
            del self._calls[lane]
            self._busy.remove(lane)
            self._changed.notify_all()
            return None
