"""What signals and `hydra-ddp cancel` mean for a running sweep."""

import logging
import signal

from ddp_launcher.backends.base import Allocation
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.store import requests
from ddp_launcher.sweep.sweep import Sweep
from ddp_launcher.system import process

log = logging.getLogger(__name__)


class Control:
    def __init__(self, sweep: Sweep, allocation: Allocation | None) -> None:
        self._sweep, self._allocation = sweep, allocation

    def on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            self._sweep.forward_signal(signum)
        else:
            # In an allocation, `hydra-ddp cancel` has the scheduler send the signal.
            is_cancel = self._allocation and self._allocation.is_cancelled()
            reason = StopReason.CANCEL if is_cancel else StopReason.INTERRUPT
            self._sweep.stop(reason, signal.Signals(signum).name, signum)

    def on_request(self, name: str) -> bool:
        """Returns False if the request is for another allocation. See store/requests.py."""
        allocation = self._allocation
        if name.isdecimal() and not (allocation and allocation.jobs and int(name) not in allocation.jobs):
            log.warning(f"Cancelling job {name}.")
            self._sweep.cancel_job(int(name))
        elif name == requests.ALL:
            self._sweep.stop(StopReason.CANCEL, "The sweep is cancelled")
        elif allocation and name == allocation.time_limit_request:
            self._sweep.stop(StopReason.ALLOCATION_END, "The time is nearly up", grace_s=allocation.time_to_save_s)
        else:
            return False
        return True
