"""The one reader of the messages that a rank gets from its supervisor.

The listener's thread starts once the script is loaded, since until then the rank may exec a new interpreter, which
would lose the messages read so far. It starts earlier only if the script forms a process group as it loads.
"""

import _thread
import os
import signal
import threading
from collections.abc import Callable

from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import Instruction, RankChannel
from ddp_launcher.protocol.watch import Look
from ddp_launcher.system import stacks


class Listener:
    def __init__(self, channel: RankChannel) -> None:
        self._channel, self._pid = channel, os.getpid()
        self._is_listening = threading.Lock()
        self._lock = threading.RLock()  # re-entrant, since a signal handler may wait inside another wait
        self._news = threading.Condition(self._lock)
        self._has_ended = False
        self.on_stop: Callable[[m.Stop], None] = lambda stop: None  # called once, on the listener's thread
        self.on_look: Callable[[Look], None] = lambda look: None  # called on the listener's thread
        # What the rank has heard so far.
        self.stop: m.Stop | None = None  # the first one
        self.answered = 0  # `ContinueTrial.answered`
        self.resolved: dict[int, bytes] = {}  # by rank
        self.end_answer: m.EndAnswer | None = None
        self.is_released = False

    def start(self) -> None:
        """May be called at any time, and again. It does nothing in a child that the task has forked."""
        if os.getpid() == self._pid and not self._is_listening.locked():
            start_hidden_thread(self._listen)

    def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        """False after the timeout, and if no further message can come."""
        if os.getpid() == self._pid:
            self.start()
            with self._lock:
                self._news.wait_for(lambda: condition() or self._has_ended, timeout_s)
        return bool(condition())

    def _listen(self) -> None:
        if not self._is_listening.acquire(blocking=False):  # two calls of `start` have overlapped
            return
        stacks.become_listener()
        for message in self._channel:
            if isinstance(message, Look):  # not under the lock, which the main thread may hold for ever
                self.on_look(message)
                continue
            with self._lock:
                self._note(message)
                self._news.notify_all()
        with self._lock:
            self._has_ended = True
            self._news.notify_all()

    def _note(self, message: Instruction) -> None:
        match message:
            case m.Stop():
                if self.stop is None:
                    self.stop = message
                    self.on_stop(message)
            case m.ContinueTrial(answered):
                self.answered = max(self.answered, answered)
            case m.Resolved(rank, values):
                self.resolved[rank] = values
            case m.EndAnswer():
                self.end_answer = message
            case m.Release():
                self.is_released = True
            case _:
                assert_never(message)


def start_hidden_thread(target: Callable[..., None], *args: object) -> None:
    """The thread takes no signals, and `threading.enumerate` does not list it: some scripts join all their threads."""

    def run() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        target(*args)

    _thread.start_new_thread(run, ())
