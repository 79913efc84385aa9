"""Threads that never keep the process from exiting."""

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec

from ddp_launcher.system.inbox import Inbox

Arguments = ParamSpec("Arguments")


def start_thread(target: Callable[..., object], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    return thread


class Background:
    """Makes calls on one thread, in order, so that the caller never waits. Signal handlers may use `call` too.

    A ThreadPoolExecutor would do, but Python waits for its threads at exit, even for one that is stuck.
    """

    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._calls: Inbox[Callable[[], object] | None] = Inbox()
        self._on_error = on_error
        self._thread = start_thread(self._run)

    def call(self, function: Callable[Arguments, object], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        self._calls.put(functools.partial(function, *args, **kwargs))

    def close(self, timeout_s: float | None = None) -> None:
        """Wait for the calls that are queued. Calls that come after this are dropped."""
        self._calls.put(None)
        self._thread.join(timeout_s)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            try:
                call()
            except BaseException as error:
                self._on_error(error)
