"""The joblib task that runs one attempt of a job on this node. No user code runs in it."""

import contextlib
import logging
import math
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from ddp_launcher.errors import LauncherError
from ddp_launcher.node import environment, ports
from ddp_launcher.node.device_locks import DeviceLocks
from ddp_launcher.node.devices import check_env_set
from ddp_launcher.node.fork_server.pool import Cancelled, ForkServerPool
from ddp_launcher.node.other_programs import find_other_programs
from ddp_launcher.node.supervisor.client import SupervisorClient
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.program import Program
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.protocol.supervisor import ForkRanks, SupervisorCommand
from ddp_launcher.protocol.watch import Look, Seen
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system import network, process

log = logging.getLogger(__name__)

_ASK_DRIVER_EVERY_S = 60


@dataclass(frozen=True)
class NodeContext:
    info: m.NodeInfo
    program: Program
    inherited: dict[str, str]  # the launcher's variables that ranks get too
    fork_servers: ForkServerPool
    device_locks: DeviceLocks | None
    settings: SweepSettings
    versions: dict[str, str]


class AttemptTask:
    def __init__(self, node: NodeContext, prepare: m.Prepare, emit: Callable[[m.Event], None]) -> None:
        self._node, self._emit = node, emit
        self._job, self._share, self._base_port = prepare.job, prepare.share, prepare.base_port
        self._is_alone = prepare.share.group_world_size == 1  # the job has no ranks on other nodes
        self._start: m.Start | None = None
        self._has_start_or_stop = threading.Event()
        self._has_turn = threading.Event()  # by Locked or Stop
        self._stopped = threading.Event()
        self._ask_driver_at = 0.0  # for other programs on the job's devices
        self.supervisor = SupervisorClient()

    def run(self) -> m.Ended:
        try:
            with contextlib.ExitStack() as held:
                # 1. Hold the job's devices and, on rank 0's node, its port until the last rank has ended.
                self._lock_devices(held)
                port = held.enter_context(self._hold_port()).number if self._share.group_rank == 0 else 0
                if self._node.device_locks and self._share.devices and not self._is_alone:
                    self._emit(m.Locked())  # after the port too, since another sweep's job may wait for the same one
                return self._run_ranks(port)
        except Cancelled:
            return m.Ended("it was stopped before its ranks started" if self._start else None)
        except (LauncherError, OSError) as error:
            return m.Ended(str(error))
        except Exception:
            return m.Ended(f"the launcher failed:\n{traceback.format_exc()}")

    def _run_ranks(self, port: int) -> m.Ended:
        shared = environment.shared_environment(self._node.inherited, self._job.env_set, self._share.threads)
        for _ in range(3):  # a fork server may die at any moment, and another takes its place
            # 2. Find a fork server whose imports suit the job's env_set.
            with self._node.fork_servers.lend(shared, self._stopped.is_set) as fork_server:
                # 3. Tell the coordinator the port. Once all the job's nodes are ready, it tells each where rank 0 is.
                start = self._wait_for_start(port, shared["OMP_NUM_THREADS"])
                # 4. Start the ranks, each with env_set and the variables of torch.distributed's rendezvous.
                # 5. Pass on their events until the last of them has ended.
                request = ForkRanks(self._assignments(start))
                if ended := self.supervisor.run(fork_server, request, self._pass_on):
                    return ended
        return m.Ended("the process that was to start its ranks died three times")

    def _pass_on(self, event: m.Event) -> None:
        """Names other programs on the job's devices when a rank fails, and now and then for the sake of a timeout."""
        has_failed = isinstance(event, m.Raised) or (isinstance(event, m.Exited) and event.code != 0)
        is_due = has_failed or (isinstance(event, Seen) and time.monotonic() >= self._ask_driver_at)
        if is_due and self._share.devices and self._ask_driver_at < math.inf and not self._stopped.is_set():
            environ = {**self._node.inherited, **self._job.env_set}
            programs = find_other_programs(self._share.devices, environ, self.supervisor.rank_pids)
            is_last = has_failed or programs is None
            self._ask_driver_at = math.inf if is_last else time.monotonic() + _ASK_DRIVER_EVERY_S
            for program in programs or ():
                self._emit(program)
        self._emit(event)

    def command(self, command: m.Start | m.Locked | SupervisorCommand) -> None:
        """Called on the node's thread, while `run` goes on in the worker."""
        match command:
            case m.Start():
                self._start = command
                self._has_start_or_stop.set()
            case m.Locked():
                self._has_turn.set()
            case m.Stop():
                self.supervisor.command(command)
                for awaited in (self._stopped, self._has_start_or_stop, self._has_turn):
                    awaited.set()
            case m.Signal() | m.ContinueTrial() | m.Resolved() | m.EndAnswer() | m.Release() | Look():
                self.supervisor.command(command)
            case _:
                assert_never(command)

    def _lock_devices(self, held: contextlib.ExitStack) -> None:
        check_env_set(self._job.env_set, self._node.inherited)
        if not (self._node.device_locks and self._share.devices):
            return
        if self._share.waits_for_turn:
            self._has_turn.wait()
        where = "" if self._is_alone else f" on {self._node.info.name}"
        holding = self._node.device_locks.holding(
            self._share.devices,
            barred=self._share.barred,
            job=self._job,
            stopped=self._stopped,
            on_wait=lambda why: self._emit(m.RankWarning(f"Job {self._job.num} waits for its turn{where}: {why}.")),
        )
        self._share = replace(self._share, devices=held.enter_context(holding))

    def _hold_port(self) -> ports.Port:
        """The base port plus the job's number, unless env_set names one."""
        named = self._job.env_set.get("MASTER_PORT")
        if named is None:
            return ports.hold_port(self._base_port or ports.DEFAULT_BASE, self._job.num, loopback=self._is_alone)
        waiting = False
        while True:
            try:
                return ports.Port(int(named), loopback=self._is_alone)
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

    def _wait_for_start(self, port: int, threads: str) -> m.Start:
        if not self._has_start_or_stop.is_set():
            count = int(threads) if threads.isdecimal() else None
            self._emit(m.Prepared(port, count, self._node.versions, self._share.devices or ()))
        self._has_start_or_stop.wait()
        if self._stopped.is_set() or self._start is None:
            raise Cancelled
        return self._start

    def _assignments(self, start: m.Start) -> list[Assignment]:
        node, share = self._node, self._share
        interface = network.gloo_interface(network.LOOPBACK if self._is_alone else node.info.address)
        assignments, shown = [], node.settings.console_ranks
        for rank in share.ranks:
            variables = environment.rank_environment(node.inherited, self._job, share, start, rank, interface)
            path = environment.module_path(node.program.path, node.inherited, variables)
            assignments.append(
                Assignment(
                    program=node.program,
                    job=self._job,
                    start=start,
                    rank=rank,
                    world_size=share.world_size,
                    has_devices=bool(share.devices),
                    environment=variables,
                    cold_command=process.python_command("ddp_launcher.rank.main", path),
                    is_shown=not shown or (share.ranks.index(rank) if shown.are_local else rank) in shown.numbers,
                )
            )
        return assignments
