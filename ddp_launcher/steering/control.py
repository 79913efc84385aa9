"""What signals and requests mean for a running sweep, and telling the allocation how the sweep ended."""

import logging
import signal

from ddp_launcher.backends.base import Allocation, SweepEnd
from ddp_launcher.coordinator.events import Resized
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.protocol import assert_never
from ddp_launcher.steering.resizing import describe_resize
from ddp_launcher.store import requests
from ddp_launcher.sweep.sweep import Sweep
from ddp_launcher.system import process

log = logging.getLogger(__name__)


class Control:
    def __init__(self, sweep: Sweep, allocation: Allocation | None) -> None:
        self._sweep, self._allocation = sweep, allocation
        self.batch_size: int | None = None  # of the sweeper's latest `launch()`; our own search has no batches
        self._stop_reason: StopReason | None = None

    def on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._sweep.forward_signal(signum)
        else:
            # In an allocation, `hydra-ddp cancel` has the scheduler send the signal.
            is_cancel = self._allocation and self._allocation.is_cancelled()
            self._stop(StopReason.CANCEL if is_cancel else StopReason.INTERRUPT, signal.Signals(signum).name, signum)

    def on_request(self, request: requests.Request, answer: requests.Answer) -> bool:
        """Returns False if the request is for the leader of another allocation."""
        allocation = self._allocation
        match request:
            case requests.CancelSweep():
                self._stop(StopReason.CANCEL, "The sweep is cancelled")
            case requests.CancelJob(job):
                if not self._runs_here(job):
                    return False
                log.warning(f"Cancelling job {job}.")
                self._sweep.cancel_job(job)
            case requests.ShowStacks(job):
                if not self._runs_here(job):
                    return False
                self._sweep.take_stacks(job, answer)
            case requests.Resize(n_jobs, index):
                if allocation and allocation.index != index:
                    return False
                self._resize(n_jobs or None, answer)
            case requests.WarnOfTimeLimit(index):
                if not (allocation and allocation.index == index):
                    return False
                self._stop(StopReason.ALLOCATION_END, "The time is nearly up", grace_s=allocation.time_to_save_s)
            case _:
                assert_never(request)
        return True

    def on_sweep_end(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if (allocation := self._allocation) is None:
            return
        statuses = [record.status for record in self._sweep.records]
        has_unfinished = not {JobStatus.WAITING, JobStatus.RUNNING, JobStatus.INTERRUPTED}.isdisjoint(statuses)
        # If a stop has interrupted the sweeper, it may not have submitted all of its jobs.
        may_have_more = self._stop_reason and error and not (allocation.jobs and len(allocation.jobs) == len(statuses))
        has_work_left = bool(has_unfinished or may_have_more)
        has_failed = bool(self._sweep.first_failure or (error and not self._stop_reason))
        allocation.note_end(SweepEnd(self._stop_reason, has_work_left, has_failed))

    def _runs_here(self, job: int) -> bool:
        """A job array divides a grid's jobs among its allocations."""
        return not (self._allocation and self._allocation.jobs) or job in self._allocation.jobs

    def _resize(self, n_jobs: int | None, answer: requests.Answer) -> None:
        def report(resized: Resized) -> None:
            log.warning(text := describe_resize(resized, self.batch_size))
            answer(text)

        self._sweep.resize(n_jobs, report)

    def _stop(self, reason: StopReason, cause: str, signum: int = signal.SIGTERM, grace_s: float | None = None) -> None:
        self._stop_reason = reason
        self._sweep.stop(reason, cause, signum, grace_s)
