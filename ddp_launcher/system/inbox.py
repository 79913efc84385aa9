"""A queue with one reader, which any thread or signal handler may write to.

The standard library has none that is safe here. `Queue.put` takes a lock, so a signal handler can deadlock in it.
Before Python 3.13, `SimpleQueue.get` can mistake a timeout that has just run out for none, and wait for ever.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Inbox(Generic[Item]):
    def __init__(self) -> None:
        self._items: deque[Item] = deque()
        self._wake_up = threading.Lock()  # a writer releases it to wake the reader

    def put(self, item: Item) -> None:
        self._items.append(item)
        with contextlib.suppress(RuntimeError):  # another writer has released it already
            self._wake_up.release()

    def get(self, timeout: float | None = None) -> Item:
        """Raises queue.Empty after the timeout. A negative timeout counts as 0."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._items:  # the last release may have been for an item that has been taken since
            if not self._wake_up.acquire(timeout=-1 if deadline is None else max(0, deadline - time.monotonic())):
                raise queue.Empty
        return self._items.popleft()

    def qsize(self) -> int:
        return len(self._items)
