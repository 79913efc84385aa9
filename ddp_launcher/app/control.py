"""What signals and `hydra-ddp cancel` mean for a running sweep, and telling the allocation how the sweep ended."""

import logging
import signal

from ddp_launcher.backends.base import Allocation, SweepEnd
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.store import requests
from ddp_launcher.sweep.sweep import Sweep
from ddp_launcher.system import process

log = logging.getLogger(__name__)


class Control:
    def __init__(self, sweep: Sweep, allocation: Allocation | None) -> None:
        self._sweep, self._allocation = sweep, allocation
        self._stop_reason: StopReason | None = None

    def on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._sweep.forward_signal(signum)
        else:
            # In an allocation, `hydra-ddp cancel` has the scheduler send the signal.
            is_cancel = self._allocation and self._allocation.is_cancelled()
            self._stop(StopReason.CANCEL if is_cancel else StopReason.INTERRUPT, signal.Signals(signum).name, signum)

    def on_request(self, name: str) -> bool:
        """Returns False if the request is for another allocation. See store/requests.py."""
        allocation = self._allocation
        if name.isdecimal() and not (allocation and allocation.jobs and int(name) not in allocation.jobs):
            log.warning(f"Cancelling job {name}.")
            self._sweep.cancel_job(int(name))
        elif name == requests.ALL:
            self._stop(StopReason.CANCEL, "The sweep is cancelled")
        elif allocation and name == allocation.time_limit_request:
            self._stop(StopReason.ALLOCATION_END, "The time is nearly up", grace_s=allocation.time_to_save_s)
        else:
            return False
        return True

    def on_sweep_end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if (allocation := self._allocation) is None:
            return
        statuses = [record.status for record in self._sweep.records]
        has_unfinished = not {JobStatus.WAITING, JobStatus.RUNNING, JobStatus.INTERRUPTED}.isdisjoint(statuses)
        # If a stop has interrupted the sweeper, it may not have submitted all of its jobs.
        may_have_more = self._stop_reason and error and not (allocation.jobs and len(allocation.jobs) == len(statuses))
        has_work_left = bool(has_unfinished or may_have_more)
        allocation.note_end(SweepEnd(self._stop_reason, has_work_left, self._sweep.first_failure is not None))

    def _stop(self, reason: StopReason, cause: str, signum: int = signal.SIGTERM, grace_s: float | None = None) -> None:
        self._stop_reason = reason
        self._sweep.stop(reason, cause, signum, grace_s)
