"""Taking over the launcher's signals for a while."""

import os
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddp_launcher.system import process
from ddp_launcher.system.threads import start_thread

_LAST_CHANCE_S = 5


@contextmanager
def handling_signals(act: Callable[[int], None]) -> Iterator[None]:
    """Call `act` for each signal. It runs between any two instructions of the main thread, so it may take no lock.

    If a Ctrl-C follows a request to stop, the process ends within seconds, whatever it is waiting for.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Python has no handlers here; supervisors still clean up when the process ends
        return
    is_forced: queue.SimpleQueue[bool] = queue.SimpleQueue()
    is_stopping = False

    def handle(signum: int, _frame: object) -> None:
        nonlocal is_stopping
        if is_stopping and signum == signal.SIGINT:
            is_forced.put(True)
        is_stopping |= signum in process.STOP_SIGNALS
        act(signum)

    def exit_if_stuck() -> None:
        if is_forced.get() and not is_over.wait(_LAST_CHANCE_S):
            os._exit(128 + signal.SIGINT)  # the supervisors see this, and kill what is left

    taken = [*process.STOP_SIGNALS, *process.USER_SIGNALS]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        taken.remove(signal.SIGHUP)
    is_over = threading.Event()
    thread = start_thread(exit_if_stuck)
    before = {signum: signal.signal(signum, handle) for signum in taken}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        is_over.set()
        is_forced.put(False)
        thread.join()
