"""The thread that drives the coordinator, and the thread that hands its events to the subscribers.

Other threads and signal handlers reach the coordinator only through `post`, so it needs no lock.
"""

import queue
import time
import traceback
from collections.abc import Callable

from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.events import SweepEvent
from ddp_launcher.coordinator.inputs import Input, StopSweep
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Placer
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.node import Stop
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import Background, start_thread

_TICK_S = 0.25
_SUSPENDED_S = 1  # a longer pause between two ticks means that the process was not running


class RunningTime:
    """A clock that stands still while the launcher is suspended, as by Ctrl-Z.

    After the launcher continues, the clock waits a moment more, so that delayed reports arrive before any timer is due.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last = self._still_until = time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        if now - self._last > _SUSPENDED_S:
            self._still_until = now + _SUSPENDED_S
        if now > self._still_until:
            self._seconds += now - self._last
        self._last = now
        return self._seconds


class Loop:
    def __init__(self, settings: SweepSettings, placer: Placer[JobState]) -> None:
        self.on_crash: Callable[[], None] = lambda: None
        self._grace_s = settings.grace_s
        self._subscribers: list[Callable[[SweepEvent], None]] = []
        self._inbox: Inbox[Input | None] = Inbox()  # None asks the loop to end once no job is left
        self._crash: str | None = None
        self._publisher = Background(self.crash)
        self._coordinator = Coordinator(settings, placer, lambda event: self._publisher.call(self._publish, event))
        self._thread = start_thread(self._run)

    def subscribe(self, subscriber: Callable[[SweepEvent], None]) -> None:
        """Each event goes to the subscribers in the order of subscribing. None of them may wait for the disk."""
        self._subscribers.append(subscriber)

    def post(self, message: Input) -> None:
        """Returns at once. Any thread or signal handler may call it."""
        self._inbox.put(message)

    def crash(self, error: BaseException) -> None:
        """Takes an error from any of our threads, and wakes the client so that `Sweep.next_event` raises it."""
        ours = "hydra-ddp-launcher has failed, and stops the sweep. Please report this:\n"
        text = str(error) if isinstance(error, LauncherError) else ours + "".join(traceback.format_exception(error))
        self._crash = self._crash or text
        self.on_crash()

    def raise_if_crashed(self) -> None:
        if self._crash is not None:
            raise LauncherError(self._crash)

    def close(self) -> None:
        """Stop the jobs that are left, and wait until the subscribers have been given every event."""
        self.post(StopSweep(Stop(StopReason.INTERRUPT, self._grace_s), "The sweep ends"))
        self._inbox.put(None)
        self._thread.join()
        self._publisher.close()

    def _run(self) -> None:
        clock, is_closing = RunningTime(), False
        try:
            while True:
                next_timer_s = self._coordinator.advance(clock.read())
                if self._crash is not None or (is_closing and self._coordinator.is_idle):
                    return
                try:
                    message = self._inbox.get(timeout=min(_TICK_S, next_timer_s or _TICK_S))
                except queue.Empty:
                    continue
                if message is None:
                    is_closing = True
                else:
                    self._coordinator.advance(clock.read())  # timers that the message sets count from now
                    self._coordinator.handle(message)
        except BaseException as error:
            self.crash(error)

    def _publish(self, event: SweepEvent) -> None:
        for subscriber in self._subscribers:
            subscriber(event)
