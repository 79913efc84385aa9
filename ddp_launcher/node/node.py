"""This machine as a node: it carries out the leader's commands, whether that is here or elsewhere."""

import functools
import os
import threading
import time
from collections.abc import Callable

from ddp_launcher import protocol as m
from ddp_launcher.node import environment
from ddp_launcher.node.fork_server.pool import ForkServerPool
from ddp_launcher.node.run import NodeContext, Run
from ddp_launcher.program.libraries import Libraries
from ddp_launcher.report.console import Console

_SAME_SIGNAL_S = 2


class LocalNode:
    def __init__(
        self,
        info: m.NodeInfo,
        app: m.App,
        libraries: Libraries,
        start_method: str,
        console: Console,
        emit: Callable[[int, m.Event], None],
    ) -> None:
        inherited = environment.inherit(os.environ)
        self._fork_servers = ForkServerPool(app, libraries, inherited, start_method)
        self._context = NodeContext(info, app, inherited, self._fork_servers, console)
        self._emit = emit
        self._runs: dict[int, Run] = {}
        self._last_signal: dict[int, tuple[float, bool]] = {}
        self._lock = threading.Lock()

    def send(self, attempt_id: int, command: m.Command) -> None:
        if isinstance(command, m.Warm):
            inherited = self._context.inherited
            self._fork_servers.start_early(environment.shared_environment(inherited, command.env_set, command.threads))
        elif isinstance(command, m.Signal):
            self.forward(command.signum, from_leader=True)
        elif isinstance(command, m.Prepare):
            self._runs[attempt_id] = Run(self._context, command, functools.partial(self._report, attempt_id))
            self._runs[attempt_id].begin()
        elif run := self._runs.get(attempt_id):
            run.command(command)

    def forward(self, signum: int, *, from_leader: bool) -> None:
        """An engine signals every launcher, so the same signal may come both directly and from the leader."""
        with self._lock:
            when, source = self._last_signal.pop(signum, (0, from_leader))
            if source != from_leader and time.monotonic() - when < _SAME_SIGNAL_S:
                return
            self._last_signal[signum] = time.monotonic(), from_leader
        for run in list(self._runs.values()):
            run.command(m.Signal(signum))

    def stop_all(self, stop: m.Stop) -> None:
        for run in list(self._runs.values()):
            run.command(stop)

    def close(self, stop: m.Stop) -> None:
        runs = list(self._runs.values())
        self.stop_all(stop)
        for run in runs:
            run.wait()
        self._fork_servers.close()

    def _report(self, attempt_id: int, event: m.Event) -> None:
        if isinstance(event, m.Ended):
            del self._runs[attempt_id]
        self._emit(attempt_id, event)


MakeNode = Callable[[m.NodeInfo, Callable[[int, m.Event], None]], LocalNode]
