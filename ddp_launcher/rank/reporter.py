"""What a rank tells its supervisor."""

import os
import time
from collections.abc import Callable, Sequence

from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import Assignment, FromRank, RankChannel
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.task.exceptions import describe_exception
from ddp_launcher.rank.task.values import printable

# After its task, rank 0 waits for slower peers, which may still fail. Not for longer, as one may be waiting for it.
_LINGER_S = 5


class Reporter:
    def __init__(self, assignment: Assignment, channel: RankChannel, listener: Listener) -> None:
        self._assignment, self._channel, self._listener = assignment, channel, listener
        self._pid = os.getpid()
        self._linger_until: float | None = None
        self.has_failed = False

    def send(self, message: FromRank) -> None:
        """Safe in a signal handler."""
        if os.getpid() == self._pid:  # the task's forked children share the connection
            self._channel.send(message)

    def warn(self, text: str) -> None:
        self.send(m.RankWarning(printable(text)))

    def raised(self, error: BaseException) -> None:
        """Only a rank's first error is reported."""
        if not self.has_failed:
            self.has_failed = True
            self.send(describe_exception(error, self._assignment.rank, self._assignment.program.script))

    def wait_for_resolved(self, ranks: Sequence[int], timeout_s: float | None = None) -> dict[int, bytes]:
        resolved = self._listener.resolved
        self._listener.wait_until(lambda: resolved.keys() >= set(ranks) or self._listener.stop, timeout_s)
        return {rank: resolved[rank] for rank in ranks if rank in resolved}

    def ask_for_end_answer(self) -> m.EndAnswer | None:
        self.send(m.TaskEnded())
        self._linger_for(lambda: self._listener.end_answer)
        return self._listener.end_answer

    def wait_for_peers(self, on_overdue: Callable[[], None]) -> None:
        """Until all other ranks have ended, or the job is stopped."""

        def is_over() -> bool:
            return self._listener.is_released or self._listener.stop is not None

        if not self._linger_for(is_over):
            on_overdue()
            self._listener.wait_until(is_over)

    def _linger_for(self, condition: Callable[[], object]) -> bool:
        self._linger_until = self._linger_until or time.monotonic() + _LINGER_S
        return self._listener.wait_until(condition, self._linger_until - time.monotonic())
