"""The thread that drives the coordinator, and the one that tells its subscribers.

Other threads and signal handlers reach the coordinator only through `post`, so it needs no lock.
"""

import queue
import signal
import time
import traceback
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.events import JobEnded, MetricsLogged, SlotFree, SweepEvent
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Placer
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import Background, start_thread

Arguments = ParamSpec("Arguments")
News = JobEnded | MetricsLogged | SlotFree  # what the sweep has to act on

_TICK_S = 0.25
_SUSPENDED_S = 1  # a longer pause between two ticks means that the process was not running


class RunningTime:
    """A clock that stands still while the launcher is suspended, as by Ctrl-Z.

    It stays still for a moment more, so that what the ranks did meanwhile arrives before any timer is due.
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
        self.is_cluster = placer.is_cluster
        self._subscribers: list[Callable[[SweepEvent], None]] = []
        self._inbox: Inbox[Callable[[], object]] = Inbox()
        self._news: Inbox[News | None] = Inbox()
        self._crash: str | None = None
        self._closing = False
        self._publisher = Background(self.crash)
        self._coordinator = Coordinator(settings, placer, lambda event: self._publisher.call(self._tell, event))
        self._thread = start_thread(self._run)

    def subscribe(self, subscriber: Callable[[SweepEvent], None]) -> None:
        """Each event goes to the subscribers in the order that they came. A slow one never holds up the loop."""
        self._subscribers.append(subscriber)

    def post(
        self,
        method: Callable[Concatenate[Coordinator, Arguments], object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """Have the loop call a method of the coordinator. Returns at once."""
        self._inbox.put(lambda: method(self._coordinator, *args, **kwargs))

    def next_news(self, *, wait: bool) -> News | None:
        """All subscribers have heard of it already."""
        news = self._news.get() if self._crash is None and (wait or self._news.qsize()) else None
        if self._crash is not None:
            raise LauncherError(self._crash)
        return news

    def crash(self, error: BaseException) -> None:
        """For an error on any of our threads, which must not leave the sweep waiting."""
        ours = "hydra-ddp-launcher has failed, and stops the sweep. Please report this:\n"
        text = str(error) if isinstance(error, LauncherError) else ours + "".join(traceback.format_exception(error))
        self._crash = self._crash or text
        self._news.put(None)

    def close(self) -> None:
        """Stop the jobs that are left, and wait until the subscribers have heard everything."""
        self.post(self._begin_closing)
        self._thread.join()
        self._publisher.close()

    def _begin_closing(self, coordinator: Coordinator) -> None:
        self._closing = True
        coordinator.interrupt(signal.SIGTERM)

    def _run(self) -> None:
        clock = RunningTime()
        try:
            while self._crash is None and not (self._closing and self._coordinator.is_idle):
                next_timer_s = self._coordinator.advance(clock.read())
                try:
                    call = self._inbox.get(timeout=min(_TICK_S, next_timer_s or _TICK_S))
                except queue.Empty:
                    continue
                self._coordinator.advance(clock.read())  # timers that the call sets count from now
                call()
        except BaseException as error:
            self.crash(error)

    def _tell(self, event: SweepEvent) -> None:
        for subscriber in self._subscribers:
            subscriber(event)
        if isinstance(event, JobEnded | SlotFree) or (isinstance(event, MetricsLogged) and event.metrics.question):
            self._news.put(event)
