"""One attempt's share on this node, from holding its port to the end of its supervisor."""

import contextlib
import logging
import signal
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass

from ddp_launcher import protocol as m
from ddp_launcher.errors import LauncherError
from ddp_launcher.node import environment, ports
from ddp_launcher.node.fork_server.client import ForkServer
from ddp_launcher.node.fork_server.pool import Cancelled, ForkServerPool
from ddp_launcher.report.console import Console
from ddp_launcher.system import network, process
from ddp_launcher.system.channel import Channel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NodeContext:
    info: m.NodeInfo
    app: m.App
    inherited: dict[str, str]
    fork_servers: ForkServerPool
    console: Console


class Run:
    def __init__(self, node: NodeContext, orders: m.Prepare, emit: Callable[[m.Event], None]) -> None:
        self._node = node
        self._job, self._share, self._base_port = orders.job, orders.share, orders.base_port
        self._emit = emit
        self._start: m.Start | None = None
        self._go = threading.Event()
        self._stopped = threading.Event()
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._supervisor: Channel | None = None
        self._pending: list[m.Command] = []

    def begin(self) -> None:
        process.start_thread(self._run)

    def wait(self) -> None:
        self._ended.wait()

    def command(self, command: m.Command) -> None:
        if isinstance(command, m.Start):
            self._start = command
            self._go.set()
            return
        with self._lock:
            if self._supervisor:
                self._supervisor.send(command)
            elif not isinstance(command, m.Signal):  # that was for the ranks running at the time
                self._pending.append(command)
        if isinstance(command, m.Stop):
            self._stopped.set()
            self._go.set()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as held:
                ended = self._prepare_and_watch(held)
        except Cancelled:
            ended = m.Ended("it was stopped before its ranks started" if self._start else None)
        except (LauncherError, OSError) as error:
            ended = m.Ended(str(error))
        except Exception:
            ended = m.Ended(traceback.format_exc())
        self._node.console.end_job(self._job.num)
        self._emit(ended)
        self._ended.set()

    def _prepare_and_watch(self, held: contextlib.ExitStack) -> m.Ended:
        port = self._hold_port() if self._share.group_rank == 0 else None
        if port:
            held.callback(port.release)
        shared = environment.shared_environment(self._node.inherited, self._job.env_set, self._share.threads)
        for _ in range(3):  # a fork server may die at any moment, and another takes its place
            with self._node.fork_servers.lend(shared, self._stopped.is_set) as fork_server:
                if not self._go.is_set():
                    self._emit(m.Prepared(port.number if port else None))
                self._go.wait()
                if self._stopped.is_set():
                    raise Cancelled
                supervisor, answer = self._fork(fork_server)
                held.callback(supervisor.close)
                if answer is None:
                    fork_server.close()
                    continue
            return self._watch(supervisor, answer.pids) if isinstance(answer, m.Started) else answer
        return m.Ended("three fork servers died before its ranks could start")

    def _hold_port(self) -> ports.Port:
        loopback = self._share.group_world_size == 1
        named = self._job.env_set.get("MASTER_PORT")
        if named is None:
            return ports.hold_port(self._base_port, self._job.num, loopback=loopback)
        waiting = False
        while True:
            try:
                return ports.Port(int(named), loopback=loopback)
            except ports.HeldByAnotherJob:
                if not waiting:
                    log.info(f"Job {self._job.num} waits for its turn: another job holds MASTER_PORT={named}.")
                waiting = True
                if self._stopped.wait(0.1):
                    raise Cancelled from None
            except OSError as error:
                raise LauncherError(
                    f"hydra.job.env_set.MASTER_PORT={named} cannot be used: {error.strerror}. "
                    "Name a free port, or leave it out to get one."
                ) from None

    def _fork(self, fork_server: ForkServer) -> tuple[Channel, m.Started | m.Ended | None]:
        supervisor = fork_server.fork_supervisor()
        alone = self._share.group_world_size == 1
        interface = network.gloo_interface(network.LOOPBACK if alone else self._node.info.address)
        supervisor.send([self._assignment(rank, interface) for rank in self._share.ranks])
        return supervisor, supervisor.receive()

    def _assignment(self, rank: int, interface: str | None) -> m.Assignment:
        assert self._start
        node, share = self._node, self._share
        variables = environment.rank_environment(node.inherited, self._job, share, self._start, rank, interface)
        path = environment.module_path(node.app.path, node.inherited, variables)
        return m.Assignment(
            app=node.app,
            job=self._job,
            start=self._start,
            rank=rank,
            world_size=share.world_size,
            has_devices=bool(share.devices),
            environment=variables,
            cold_command=process.python_command("ddp_launcher.rank.main", path),
        )

    def _watch(self, supervisor: Channel, pids: list[int]) -> m.Ended:
        with self._lock:
            self._supervisor = supervisor
            for command in self._pending:
                supervisor.send(command)
        for message in supervisor:
            if isinstance(message, m.Output):
                self._node.console.rank_output(self._job.num, message)
            elif isinstance(message, m.Progress):
                self._node.console.rank_progress(self._job.num, message)
            elif isinstance(message, m.Ended):
                ended = message
                break
            else:
                self._emit(message)
        else:
            ended = m.Ended("the process that watched its ranks was killed")
        if ended.problem:
            for pid in pids:  # the ranks die with their supervisor, but their children do not
                process.send_signal(-pid, signal.SIGKILL)
        return ended
