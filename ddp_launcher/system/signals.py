"""Taking over the launcher's signals for a while."""

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ddp_launcher.system import process


@contextmanager
def handling_signals(act: Callable[[int], None], exit_at_once: Callable[[], bool] = bool) -> Iterator[None]:
    """Call `act` for each signal, on a thread of its own, where it may take locks.

    While `exit_at_once` holds, a signal to stop raises SystemExit in the main thread instead.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Python has no handlers here; supervisors still clean up when the process ends
        return
    received: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def note(signum: int, _frame: object) -> None:
        if signum in process.STOP_SIGNALS and exit_at_once():
            raise SystemExit(128 + signum)
        received.put(signum)  # safe to re-enter

    def deliver() -> None:
        for signum in iter(received.get, None):
            act(signum)

    taken = [*process.STOP_SIGNALS, *process.USER_SIGNALS]
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        taken.remove(signal.SIGHUP)
    thread = process.start_thread(deliver)
    before = {signum: signal.signal(signum, note) for signum in taken}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        received.put(None)
        thread.join()
