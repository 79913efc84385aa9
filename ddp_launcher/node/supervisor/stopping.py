"""A supervisor's decisions: which rank gets which signal when, and whose task was cut short.

Nothing here reads a clock or touches a process. The caller passes the time in, and sends the signals.
"""

import math
import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import Report
from ddp_launcher.system.process import STOP_SIGNALS, USER_SIGNALS

Delivery = tuple[int, int]  # a rank, and the signal to send it


@dataclass
class _Rank:
    has_exited: bool = False
    has_reported: bool = False  # its task is over, and only callbacks and exit handlers are left
    is_stopped: bool = False  # whatever it reports from now on is no result and no failure
    has_stop_signal: bool = False  # a second one could interrupt the handler that saves
    user_signal: int = 0  # the last SIGUSR1 or SIGUSR2 that it has handled
    may_leave_until: float = -math.inf  # an end before this time is put down to `user_signal`
    awaits_save: bool = False  # no file has been written since `user_signal`, so the script may not have acted on it


class Stopping:
    def __init__(
        self, ranks: Iterable[int], grace_s: float, now: float, has_handler: Callable[[int, int], bool]
    ) -> None:
        """`has_handler` takes a rank and a signal."""
        self._ranks = {number: _Rank() for number in ranks}
        self._grace_s, self._started_at, self._has_handler = grace_s, now, has_handler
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
                        self.on_signal(number, warning, now)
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
            deliveries += [(number, signum) for number in self._in_task if self._needs_asking(number, signum, now)]
        if now >= self._kill_at and not self.has_killed:
            self.has_killed = True
            for number in self.running:
                self._ranks[number].is_stopped = True
                deliveries.append((number, signal.SIGKILL))
        return deliveries

    def _needs_asking(self, number: int, signum: int, now: float) -> bool:
        rank = self._ranks[number]
        # It may be saving because of SIGUSR1, and a signal without a handler would tear that checkpoint.
        would_tear = now < rank.may_leave_until and not self._has_handler(number, signum)
        return not (rank.has_stop_signal or would_tear)

    def on_signal(self, number: int, signum: int, now: float) -> list[m.Event]:
        """A rank handles a signal, whoever sent it."""
        rank = self._ranks[number]
        if signum in USER_SIGNALS:
            # Often rank 0 saves for all. A peer does not wait for a save that may be on another node, or already over.
            rank.awaits_save = number == 0 or (0 in self._ranks and not self._ranks[0].user_signal)
            rank.user_signal, rank.may_leave_until = signum, self._time_to_leave_by(now)
            return []
        rank.has_stop_signal = True
        return [] if rank.has_reported else self._cut_short(number, signum)

    def on_saved(self, now: float) -> None:
        """Any of the ranks writes a file.

        A script may look at its flag only once in an epoch, however long that is. So a task counts as having trained
        on after SIGUSR1 or SIGUSR2 only if it has saved, and has gone on for long after that.
        """
        for rank in self._ranks.values():
            if rank.awaits_save:
                rank.awaits_save, rank.may_leave_until = False, self._time_to_leave_by(now)

    def _time_to_leave_by(self, now: float) -> float:
        """The time that the job has run is the best bound that we have on the rest of an epoch and a last test."""
        return now + max(self._grace_s, now - self._started_at)

    def on_own_signal(self, signum: int) -> list[m.Event]:
        """The supervisor got SIGTERM or SIGINT, as it does when a scheduler signals every process of a step."""
        return [event for number in self._in_task for event in self._cut_short(number, signum)]

    def on_pruned(self, number: int) -> None:
        self._ranks[number].is_stopped = True

    def on_report(self, number: int, report: Report, now: float) -> list[m.Event]:
        """The events to pass on for it."""
        rank = self._ranks[number]
        events = self._blame_user_signal(number, now, has_failed=isinstance(report, m.Raised))
        rank.has_reported = True
        return [*events, replace(report, stopped=rank.is_stopped)]

    def would_hide(self, raised: m.Raised) -> bool:
        """Whether no failure report will show this error, although it is the rank's own, as from a failed save."""
        has_failure_report = self.stop is not None and self.stop.reason in (StopReason.FAILURE, StopReason.DEADLOCK)
        return self._ranks[raised.rank].is_stopped and not (raised.is_consequence or has_failure_report)

    def on_reaped(self, number: int) -> None:
        """Its process id may be reused from now on. Its last messages may be still to come."""
        self._ranks[number].has_exited = True

    def on_exit(self, number: int, code: int, stderr_tail: str, now: float) -> list[m.Event]:
        """After the rank's last message."""
        events: list[m.Event] = []
        if -code in (*STOP_SIGNALS, *USER_SIGNALS):
            events = self._cut_short(number, -code)
        elif code >= 0:
            events = self._blame_user_signal(number, now, has_failed=code > 0)
        return [*events, m.Exited(number, code, stderr_tail, self._ranks[number].is_stopped)]

    def _blame_user_signal(self, number: int, now: float, has_failed: bool) -> list[m.Event]:
        rank = self._ranks[number]
        may_be_the_cause = now < rank.may_leave_until or (rank.awaits_save and not has_failed)
        return self._cut_short(number, rank.user_signal) if may_be_the_cause and not rank.has_reported else []

    def _cut_short(self, number: int, signum: int) -> list[m.Event]:
        rank = self._ranks[number]
        was_stopped, rank.is_stopped = rank.is_stopped, True
        return [] if was_stopped else [m.Signalled(number, signum)]
