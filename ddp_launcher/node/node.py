"""This machine as a node. It carries out the coordinator's commands, whether that runs here or elsewhere."""

import contextlib
import importlib.metadata
import platform
import threading
import time
from collections.abc import Callable, Mapping

from ddp_launcher.node import environment
from ddp_launcher.node.device_locks import DeviceLocks
from ddp_launcher.node.fork_server.head_start import HeadStart
from ddp_launcher.node.fork_server.pool import ForkServerPool
from ddp_launcher.node.joblib_backend import start_task
from ddp_launcher.node.worker import AttemptTask, NodeContext
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.settings.variables import JOB_NUM
from ddp_launcher.system.process import IS_LINUX
from ddp_launcher.system.threads import Background, start_thread

# A record has the version of each of these that the app imports.
_MAIN_LIBRARIES = frozenset(
    {"accelerate", "lightning", "numpy", "pytorch_lightning", "torchmetrics", "torchvision", "transformers"}
)
_SAME_SIGNAL_S = 2
_CHECK_EVERY_S = 0.5


class Node:
    def __init__(
        self,
        program: Program,
        settings: SweepSettings,
        environ: Mapping[str, str],
        info: m.NodeInfo,
        emit: Callable[[m.FromNode], None],
        on_error: Callable[[BaseException], None],
        head_start: HeadStart | None = None,
    ) -> None:
        """`emit` takes the node's events, on any thread. `on_error` takes a fault in the node's own code."""
        inherited = environment.inherit(environ)
        self._fork_servers = ForkServerPool(program, inherited, settings.start_method, head_start)
        is_locking = settings.lock_devices and IS_LINUX and JOB_NUM not in environ  # an outer sweep has the locks
        locks = DeviceLocks(info.devices, settings.jobs_per_device, inherited) if is_locking else None
        self._context = NodeContext(info, program, inherited, self._fork_servers, locks, settings, _versions(program))
        self._emit = emit
        self._tasks: dict[int, AttemptTask] = {}
        self._last_signal: dict[int, tuple[float, bool]] = {}
        self._closing = False
        self._drained = threading.Event()
        self._commands = Background(on_error)
        start_thread(self._watch_helpers)

    def send(self, envelope: m.ToNode) -> None:
        """Returns at once."""
        self._commands.call(self._carry_out, envelope.attempt_id, envelope.command)

    def forward_own_signal(self, signum: int) -> None:
        self._commands.call(self._forward, signum, from_leader=False)

    def close(self, stop: m.Stop) -> None:
        """Stop all attempts, and wait for their end."""
        self.send(m.ToNode(None, stop))
        self._commands.call(self._note_if_drained, closing=True)
        self._drained.wait()
        self._commands.close()
        self._fork_servers.close()

    def _watch_helpers(self) -> None:
        """Resume fork servers and supervisors that got SIGSTOP. Any other thread may be blocked, waiting for one."""
        while not self._drained.wait(_CHECK_EVERY_S):
            self._fork_servers.resume_stopped()
            for task in list(self._tasks.values()):
                task.supervisor.check(_CHECK_EVERY_S)

    def _carry_out(self, attempt_id: int | None, command: m.Command) -> None:
        match command:
            case m.Warm(env_set, threads):
                shared = environment.shared_environment(self._context.inherited, env_set, threads)
                self._fork_servers.start_early(shared)
            case m.Signal(signum):
                self._forward(signum, from_leader=True)
            case m.Prepare():
                assert attempt_id is not None
                self._start(attempt_id, command)
            case _:
                for task_id, task in self._tasks.items():
                    if attempt_id in (task_id, None):
                        task.command(command)

    def _start(self, attempt_id: int, prepare: m.Prepare) -> None:
        task = AttemptTask(self._context, prepare, lambda event: self._emit(m.FromNode(attempt_id, event)))
        start_task(task.run, on_done=lambda get_result: self._commands.call(self._finish, attempt_id, get_result))
        self._tasks[attempt_id] = task

    def _finish(self, attempt_id: int, get_result: Callable[[], m.Ended]) -> None:
        del self._tasks[attempt_id]
        self._note_if_drained()
        self._emit(m.FromNode(attempt_id, get_result()))

    def _note_if_drained(self, *, closing: bool = False) -> None:
        self._closing |= closing
        if self._closing and not self._tasks:
            self._drained.set()

    def _forward(self, signum: int, *, from_leader: bool) -> None:
        """A scheduler signals every launcher, so the same signal may come both directly and from the leader."""
        when, source = self._last_signal.pop(signum, (0, from_leader))
        if source == from_leader or time.monotonic() - when >= _SAME_SIGNAL_S:
            self._last_signal[signum] = time.monotonic(), from_leader
            for task in self._tasks.values():
                task.command(m.Signal(signum))


def _versions(program: Program) -> dict[str, str]:
    versions = {"python": platform.python_version()}
    imported = sorted(_MAIN_LIBRARIES.intersection(program.libraries.modules))
    for name in ("torch", "hydra-core", "hydra-ddp-launcher", *imported):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


# Takes the node's description, `emit` and `on_error`.
MakeNode = Callable[[m.NodeInfo, Callable[[m.FromNode], None], Callable[[BaseException], None]], Node]
