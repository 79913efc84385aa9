"""A fork server's life: preload, then fork a supervisor on each request. It keeps to one thread."""

import contextlib
import functools
import gc
import os
import resource
import signal
import time
from typing import NoReturn

import psutil

from ddp_launcher.node.fork_server.forked import run_forked
from ddp_launcher.node.fork_server.preload import Preloader
from ddp_launcher.node.supervisor.main import RunRank, run_supervisor
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import fork_server as m
from ddp_launcher.protocol.program import Libraries
from ddp_launcher.rank.cold import exec_cold
from ddp_launcher.system import process
from ddp_launcher.system.channel import Channel

_KILL_ORPHANS_FOR_S = 5  # at most, since no job can start meanwhile


def main(channel_fd: int, launcher: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_BLOCK, process.HELD_SIGNALS)
    process.die_with_parent(launcher)
    process.set_name(process.FORK_SERVER_NAME)
    os.set_inheritable(channel_fd, False)
    _Server(Channel(channel_fd)).serve()
    os._exit(0)


class _Server:
    def __init__(self, node: Channel[m.FromForkServer, m.ToForkServer]) -> None:
        self._node = node
        self._run_rank: RunRank = exec_cold
        self._started_by_imports: list[psutil.Process] = []

    def serve(self) -> None:
        for request in self._node:
            match request:
                case m.Configure():
                    self._configure(request)
                case m.ImportEarly(libraries):
                    self._preloader.load(libraries)
                case m.Preload(libraries):
                    self._node.send(self._preload(libraries))
                case m.DependsOn(name):
                    self._node.send(m.Dependence(self._preloader.dependencies.includes(name)))
                case m.Fork():
                    self._node.send(m.Forked(self._fork()))
                case m.KillOrphans(supervisor):
                    self._kill_orphans(supervisor)
                    self._node.send(m.OrphansKilled())
                case _:
                    assert_never(request)

    def _configure(self, request: m.Configure) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (request.open_files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        os.environ.update({name: text for name, text in request.set_before.items() if name not in request.per_rank})
        gc.disable()  # imports make little garbage, and collecting it would take a fifth of their time
        self._per_rank = request.per_rank

    @functools.cached_property
    def _preloader(self) -> Preloader:
        """A fork server for cold ranks makes none, so it still works where preloading does not."""
        return Preloader(self._per_rank)

    def _preload(self, libraries: Libraries | None) -> m.Preloaded:
        report = m.Preloaded(unsafe={}, failed={})
        if libraries:
            self._preloader.load(libraries)
            self._run_rank = functools.partial(run_forked, self._preloader.dependencies)
            report = self._preloader.finish()
        process.set_name(process.FORK_SERVER_NAME)  # torch 2.4 renames it at import, and `_kill_orphans` goes by name
        gc.freeze()  # a collection in a rank would write to every object's header, and so copy the shared pages
        gc.enable()
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
        process.adopt_orphans()
        self._started_by_imports = psutil.Process().children()
        return report

    def _fork(self) -> int | OSError:
        with contextlib.closing(self._node.receive_channel()) as channel:
            try:
                pid = os.fork()
            except OSError as error:
                return error
            if pid == 0:
                self._node.close()
                # The launcher learns of a fork server's end when its output pipe closes, so the child must not hold it.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), 1)
                    os.dup2(nowhere.fileno(), 2)
                run_supervisor(channel, self._run_rank)
        return pid

    def _kill_orphans(self, supervisor: int) -> None:
        """We adopt each killed process's children in turn, so repeat until two passes in a row find no orphan."""
        deadline, empty_passes = time.monotonic() + _KILL_ORPHANS_FOR_S, 0
        while empty_passes < 2 and time.monotonic() < deadline:
            empty_passes += 1
            for child in psutil.Process().children():
                with contextlib.suppress(psutil.Error):
                    # A supervisor that has just been forked still has the fork server's name.
                    is_supervisor = child.name() in (process.SUPERVISOR_NAME, process.FORK_SERVER_NAME)
                    if child.pid == supervisor or not (is_supervisor or child in self._started_by_imports):
                        empty_passes = 0
                        child.kill()
            time.sleep(0.01)
