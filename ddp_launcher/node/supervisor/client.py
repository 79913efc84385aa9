"""A worker's handle on the supervisor of its attempt."""

import math
import signal
import threading
from collections.abc import Callable

from ddp_launcher.node.fork_server.client import ForkServer
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.supervisor import ForkRanks, FromSupervisor, Started, SupervisorCommand, ToSupervisor
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel

_OVERDUE_S = 5  # a supervisor that has not killed its ranks so long after the grace period is stuck


class SupervisorClient:
    def __init__(self) -> None:
        self.rank_pids: list[int] = []
        self._pid: int | None = None
        self._channel: Channel[ToSupervisor, FromSupervisor] | None = None  # set while the ranks run
        self._pending: list[SupervisorCommand] = []  # commands that came before the ranks started
        self._left_s = math.inf
        self._lock = threading.Lock()

    def run(self, fork_server: ForkServer, request: ForkRanks, emit: Callable[[m.Event], None]) -> m.Ended | None:
        """Start the ranks and pass on their events until they have ended. None if no rank could be forked."""
        if (forked := fork_server.fork_supervisor()) is None:
            return None
        channel: Channel[ToSupervisor, FromSupervisor]
        self._pid, channel = forked
        ended = None
        try:
            channel.send(request)
            for message in channel:
                if isinstance(message, Started):
                    self.rank_pids = message.pids
                    self._send_pending(channel)
                elif isinstance(message, m.Ended):
                    ended = message
                    break
                else:
                    emit(message)
        finally:
            channel.close()
            if ended is None or ended.problem:  # the ranks die with their supervisor, but their children do not
                for pid in self.rank_pids:
                    process.send_signal(-pid, signal.SIGKILL)
                fork_server.kill_orphans(self._pid)
            self._pid = None
        return ended or (m.Ended("the process that watched its ranks was killed") if self.rank_pids else None)

    def command(self, command: SupervisorCommand) -> None:
        if isinstance(command, m.Stop):
            self._left_s = min(self._left_s, command.grace_s + _OVERDUE_S)
        with self._lock:
            if self._channel:
                self._channel.send(command)
            elif not isinstance(command, m.Signal):  # a signal is only for ranks that are running already
                self._pending.append(command)

    def check(self, waited_s: float) -> None:
        """For the node's watchdog: resume a supervisor that was stopped, and do its work if it is stuck."""
        if (pid := self._pid) is None:
            return
        process.resume_if_stopped(pid)
        self._left_s -= waited_s  # the clock would also count time in which the whole Slurm step is suspended
        # The supervisor goes last, so that the job keeps its devices until the ranks have let go of them.
        if self._left_s < 0 and not process.signal_descendants(pid, signal.SIGKILL):
            process.send_signal(pid, signal.SIGKILL)

    def _send_pending(self, channel: Channel[ToSupervisor, FromSupervisor]) -> None:
        with self._lock:
            self._channel = channel
            for command in self._pending:
                channel.send(command)
