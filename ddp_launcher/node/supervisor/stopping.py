"""A supervisor's decisions: which rank gets which signal when, and whose task was cut short.

Nothing here reads a clock or touches a process. The caller passes the time in, and sends the signals.
"""

import math
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import TaskEnding
from ddp_launcher.system.process import STOP_SIGNALS, USER_SIGNALS

Delivery = tuple[int, int]  # a rank, and the signal to send it


@dataclass
class _Rank:
    has_exited: bool = False
    has_reported: bool = False  # its task is over, and only callbacks and exit handlers are left
    is_stopped: bool = False  # whatever it reports from now on is no result and no failure
    has_stop_signal: bool = False  # a second one could interrupt the handler that saves
    # The last SIGUSR1 or SIGUSR2 that it has handled. A script may look at its flag only once in an epoch, and then
    # return. From outside, that looks like the end of its training, so however late the task ends, it was cut short.
    user_signal: int = 0


class Stopping:
    def __init__(self, ranks: Iterable[int], has_handler: Callable[[int, int], bool]) -> None:
        """`has_handler` takes a rank and a signal."""
        self._ranks = {number: _Rank() for number in ranks}
        self._has_handler = has_handler
        self.stop: m.Stop | None = None  # the first one
        self.has_killed = False
        self._ask_at = self._kill_at = math.inf

    @property
    def next_deadline(self) -> float:
        """When `due_signals` has something to do."""
        return min(self._ask_at, math.inf if self.has_killed else self._kill_at)

    @property
    def running(self) -> list[int]:
        return [number for number, rank in self._ranks.items() if not rank.has_exited]

    @property
    def _in_task(self) -> list[int]:
        return [number for number in self.running if not self._ranks[number].has_reported]

    def on_stop(self, stop: m.Stop, now: float) -> list[Delivery]:
        """Every stop goes the same way: ask, wait, kill. A repeated stop can only shorten the wait."""
        warning = None
        if self.stop is None:
            self.stop = stop
            for number in self._in_task:
                self._ranks[number].is_stopped = True
            # A pruned rank is asked by the `Stop` message alone, since a signal would cut into the user's code.
            self._ask_at = math.inf if stop.reason is StopReason.PRUNE else now
            if stop.reason is StopReason.ALLOCATION_END and (warning := self._time_limit_warning()):
                self._ask_at = now + stop.grace_s / 2
                for number in self._in_task:
                    if self._has_handler(number, warning):
                        self.on_signal(number, warning)
        self._kill_at = min(self._kill_at, now + stop.grace_s)
        return [(number, warning) for number in self._in_task] if warning else []

    def _time_limit_warning(self) -> signal.Signals | None:
        """Scripts for submitit save on SIGUSR2, and Lightning on SIGUSR1. None if no rank handles either."""
        for signum in (signal.SIGUSR2, signal.SIGUSR1):
            if any(self._has_handler(number, signum) for number in self._in_task):
                return signum
        return None

    def due_signals(self, now: float) -> list[Delivery]:
        deliveries: list[Delivery] = []
        if self.stop and now >= self._ask_at:
            self._ask_at, signum = math.inf, self.stop.signum
            deliveries += [(number, signum) for number in self._in_task if self._needs_asking(number, signum)]
        if now >= self._kill_at and not self.has_killed:
            self.has_killed = True
            for number in self.running:
                self._ranks[number].is_stopped = True
                deliveries.append((number, signal.SIGKILL))
        return deliveries

    def _needs_asking(self, number: int, signum: int) -> bool:
        rank = self._ranks[number]
        # It may be saving because of SIGUSR1, and a signal without a handler would tear that checkpoint.
        would_tear = rank.user_signal and not self._has_handler(number, signum)
        return not (rank.has_stop_signal or would_tear)

    def on_signal(self, number: int, signum: int) -> list[m.Event]:
        """A rank handles a signal, whoever sent it."""
        rank = self._ranks[number]
        if signum in USER_SIGNALS:
            rank.user_signal = signum
            return []
        rank.has_stop_signal = True
        return [] if rank.has_reported else self._cut_short(number, signum)

    def on_own_signal(self, signum: int) -> list[m.Event]:
        """The supervisor got SIGTERM or SIGINT, as it does when a scheduler signals every process of a step."""
        return [event for number in self._in_task for event in self._cut_short(number, signum)]

    def on_pruned(self, number: int) -> None:
        self._ranks[number].is_stopped = True

    def on_report(self, number: int, report: TaskEnding) -> list[m.Event]:
        """The events to pass on for it."""
        rank = self._ranks[number]
        events = self._blame_user_signal(number)
        rank.has_reported = True
        return [*events, replace(report, stopped=rank.is_stopped)]

    def would_hide(self, raised: m.Raised) -> bool:
        """Whether no failure report will show this error, although it is the rank's own, as from a failed save."""
        has_failure_report = self.stop is not None and self.stop.reason in (StopReason.FAILURE, StopReason.DEADLOCK)
        return self._ranks[raised.rank].is_stopped and not (raised.is_consequence or has_failure_report)

    def on_reaped(self, number: int) -> None:
        """Its process id may be reused from now on. Its last messages may be still to come."""
        self._ranks[number].has_exited = True

    def on_exit(self, number: int, code: int, stderr_tail: str) -> list[m.Event]:
        """After the rank's last message."""
        events: list[m.Event] = []
        if -code in (*STOP_SIGNALS, *USER_SIGNALS):
            events = self._cut_short(number, -code)
        elif code >= 0:
            events = self._blame_user_signal(number)
        return [*events, m.Exited(number, code, stderr_tail, self._ranks[number].is_stopped)]

    def _blame_user_signal(self, number: int) -> list[m.Event]:
        rank = self._ranks[number]
        return self._cut_short(number, rank.user_signal) if rank.user_signal and not rank.has_reported else []

    def _cut_short(self, number: int, signum: int) -> list[m.Event]:
        rank = self._ranks[number]
        was_stopped, rank.is_stopped = rank.is_stopped, True
        return [] if was_stopped else [m.Signalled(number, signum)]
