"""A worker's handle on the supervisor of its attempt."""

import signal
import threading
from collections.abc import Callable

from ddp_launcher import protocol as m
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.fork_server.client import ForkServer
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel


class SupervisorClient:
    def __init__(self) -> None:
        self._channel: Channel | None = None
        self._rank_pids: list[int] = []
        self._pending: list[object] = []  # commands that came before the ranks ran
        self._lock = threading.Lock()

    def start(self, fork_server: ForkServer, assignments: list[m.Assignment]) -> bool:
        """False if the fork server has died."""
        channel = fork_server.fork_supervisor()
        channel.send(assignments)
        answer = channel.receive()
        if not isinstance(answer, m.Started):
            channel.close()
            if answer is None:
                return False
            raise LauncherError(answer.problem)
        self._rank_pids = answer.pids
        with self._lock:
            self._channel = channel
            for command in self._pending:
                channel.send(command)
        return True

    def command(self, command: object) -> None:
        with self._lock:
            if self._channel:
                self._channel.send(command)
            elif not isinstance(command, m.Signal):  # that was for the ranks that were running at the time
                self._pending.append(command)

    def watch(self, emit: Callable[[m.Event], None]) -> m.Ended:
        assert self._channel
        ended = m.Ended("the process that watched its ranks was killed")
        try:
            for message in self._channel:
                if isinstance(message, m.Ended):
                    ended = message
                    break
                emit(message)
        finally:
            self._channel.close()
            if ended.problem:
                for pid in self._rank_pids:  # the ranks die with their supervisor, but their children do not
                    process.send_signal(-pid, signal.SIGKILL)
        return ended
