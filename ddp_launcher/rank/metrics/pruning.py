"""How a rank leaves the task of a pruned job: inside `log_metrics` or inside a collective, and nowhere else.

A call of `log_metrics` with the pruner's metric is a question, and each rank numbers its questions from 1.
`Stop.question` is the number of the call that caused the pruning, and a rank raises `JobPruned` when it reaches that
call. A rank that does not reach it in time shuts its process groups' connections, so that its current or next
collective raises. The decision to prune is made in the leader, in search/pruning.py.
"""

import sys
import time
from collections.abc import Callable

from ddp_launcher.compat.torch.errors import is_lost_peer
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.rank.listener import Listener, start_hidden_thread

# How long a rank other than 0 waits for an answer: at first or after a timeout, and once an answer has come in time.
_FIRST_WAIT_S, _IN_STEP_WAIT_S = 5, 120
_MOST_MISSES = 3  # after so many timeouts in a row, a rank no longer waits for answers
_OUT_OF_STEP_WAIT_S = 1  # for a rank whose calls do not match rank 0's, to finish a collective that rank 0 has left
_STOP_DELAY_S = 1  # a pruned peer's exit may be noticed before this rank's `Stop` arrives


class JobPruned(SystemExit):
    """Like `sys.exit(0)`, it passes `except Exception`, runs `finally` and `atexit`, and prints no traceback."""

    def __init__(self) -> None:
        super().__init__(0)


class Pruning:
    def __init__(
        self, rank: int, listener: Listener, send: Callable[[m.Pruned], None], disconnect: Callable[[], None]
    ) -> None:
        self._rank, self._listener, self._send, self._disconnect = rank, listener, send, disconnect
        self._questions = self._misses = 0
        self._wait_s = _FIRST_WAIT_S
        self.is_leaving = self._is_pruned_by_script = False
        self.has_script_ended = False
        listener.on_stop = self._on_stop

    @property
    def _stop(self) -> m.Stop | None:
        stop = self._listener.stop
        return stop if stop and stop.reason is StopReason.PRUNE else None

    def next_question(self) -> int:
        self._questions += 1
        return self._questions

    def wait_for_answer(self, question: int) -> None:
        """Only rank 0 sends the value. Other ranks wait with a timeout, since their calls may not match rank 0's."""
        if self._misses >= _MOST_MISSES:
            return
        listener, timeout_s = self._listener, None if self._rank == 0 else self._wait_s
        if listener.wait_until(lambda: listener.answered >= question or listener.stop, timeout_s):
            self._misses, self._wait_s = 0, _IN_STEP_WAIT_S
        else:
            self._misses, self._wait_s = self._misses + 1, _FIRST_WAIT_S

    def leave_if_due(self) -> None:
        """Raises `JobPruned` from `log_metrics`, but not a second time in a `finally` block or an exit handler."""
        is_cleaning_up = self.has_script_ended or (self.is_leaving and sys.exc_info()[1] is not None)
        if self._stop and self._questions >= self._stop.question and not is_cleaning_up:
            self.is_leaving = True
            raise JobPruned

    def is_pruned(self, ending: BaseException | None) -> bool:
        """Takes the exception that ended the task or the script, if any. `optuna.TrialPruned` prunes the whole job."""
        if is_trial_pruned(ending) and not self._is_pruned_by_script:
            self._is_pruned_by_script = True
            self._send(m.Pruned(self._rank))
        elif ending is not None and is_lost_peer(ending) and not self.is_leaving:
            self._listener.wait_until(lambda: self._listener.stop, _STOP_DELAY_S)
        self.is_leaving = self._is_pruned_by_script or self._stop is not None
        return self.is_leaving

    def _on_stop(self, stop: m.Stop) -> None:
        if stop.reason is StopReason.PRUNE:
            start_hidden_thread(self._disconnect_unless_leaving, time_to_leave_s(stop, self._questions))
        elif stop.reason is StopReason.DEADLOCK:  # or a handler for SIGTERM would never get to run
            self._disconnect()

    def _disconnect_unless_leaving(self, delay_s: float) -> None:
        """A rank that is leaving keeps its connections, so collectives in `finally` work if all ranks get there."""
        time.sleep(delay_s)
        if not (self.is_leaving or self.has_script_ended):
            self._disconnect()


def time_to_leave_s(stop: m.Stop, questions: int) -> float:
    """How long a rank that has made `questions` calls gets to reach call `stop.question`, before it disconnects."""
    if 0 < questions <= stop.question:  # this rank calls `log_metrics` too, and is not ahead of rank 0
        return stop.grace_s / 2
    may_still_come = stop.question == 0 or (stop.question == 1 and questions == 0)
    return min(stop.grace_s / 2, _FIRST_WAIT_S if may_still_come else _OUT_OF_STEP_WAIT_S)


def is_trial_pruned(error: BaseException | None) -> bool:
    exceptions = sys.modules.get("optuna.exceptions")
    return exceptions is not None and isinstance(error, exceptions.TrialPruned)
