"""Taking over the launcher's signals for a while."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ddp_launcher.system import process
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

_LAST_CHANCE_S = 5
_OVERDUE_S = 60


@contextlib.contextmanager
def handling_signals(act: Callable[[int], None], grace_s: float) -> Iterator[None]:
    """Call `act` for each signal. It runs between any two instructions of the main thread, so it may take no lock.

    Whatever the process is waiting for, it ends soon after the grace period, and within seconds of a second Ctrl-C.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread may set handlers; supervisors still clean up when the process ends
        return
    stops: Inbox[int | None] = Inbox()

    def handle(signum: int, _frame: object) -> None:
        if signum in process.STOP_SIGNALS:
            stops.put(signum)
        act(signum)

    def exit_if_stuck() -> None:
        first = signum = stops.get()
        deadline = time.monotonic() + grace_s + _OVERDUE_S
        with contextlib.suppress(queue.Empty):
            while signum is not None:
                signum = stops.get(timeout=deadline - time.monotonic())
                if signum == signal.SIGINT:
                    deadline = min(deadline, time.monotonic() + _LAST_CHANCE_S)
            return
        os._exit(128 + (first or 0))  # the supervisors see our exit, and kill their ranks

    taken = [*process.STOP_SIGNALS, *process.USER_SIGNALS]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        taken.remove(signal.SIGHUP)
    thread = start_thread(exit_if_stuck)
    before = {signum: signal.signal(signum, handle) for signum in taken}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        stops.put(None)
        thread.join()
