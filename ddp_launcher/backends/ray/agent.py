"""The actor that makes a Ray node one of ours. It holds no resources: its jobs run in placement groups."""

import os
import queue
from dataclasses import dataclass
from pathlib import Path

import ray

from ddp_launcher.backends.ray.logs import LogPiece, LogSender
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.node import Node
from ddp_launcher.program.shipping import settle_in
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.sweep_info import SweepInfo, read_info
from ddp_launcher.system.inbox import Inbox

_MOST_AT_ONCE = 256
_LONGEST_WAIT_S = 5


@dataclass(frozen=True)
class Orders:
    program: Program
    settings: SweepSettings
    sweep_dir: Path
    info: SweepInfo | None  # as the driver has written it there
    has_working_dir: bool


class Agent:
    def __init__(self, orders: Orders, info: m.NodeInfo) -> None:
        self._grace_s = orders.settings.grace_s
        self._news: Inbox[m.FromNode | LogPiece | BaseException] = Inbox()
        self._logs = None if read_info(orders.sweep_dir) == orders.info else LogSender(self._news.put)
        orders.sweep_dir.mkdir(parents=True, exist_ok=True)
        cwd = os.getcwd() if orders.has_working_dir else None
        program = settle_in(orders.program, orders.sweep_dir / ".ddp" / "project" / info.name, cwd)
        environ = dict(os.environ)
        if "OMP_NUM_THREADS" not in ray.get_runtime_context().runtime_env.get("env_vars", {}):
            environ.pop("OMP_NUM_THREADS", None)  # Ray's own, for an actor without CPUs
        self._node = Node(program, orders.settings, environ, info, self._emit, self._news.put)

    def sees_sweep_folder(self) -> bool:
        return self._logs is None

    def send(self, commands: list[m.ToNode]) -> None:
        for envelope in commands:
            if self._logs and isinstance(envelope.command, m.Prepare):
                self._logs.watch(envelope.attempt_id, envelope.command.job.output_dir)
            self._node.send(envelope)

    def events(self) -> list[m.FromNode | LogPiece]:
        try:
            batch = [self._news.get(timeout=_LONGEST_WAIT_S)]
        except queue.Empty:
            return []
        batch += [self._news.get() for _ in range(min(self._news.qsize(), _MOST_AT_ONCE))]
        for news in batch:
            if isinstance(news, BaseException):  # a fault in the node's own code
                raise news
        return [news for news in batch if not isinstance(news, BaseException)]

    def close(self) -> None:
        self._node.close(m.Stop(StopReason.INTERRUPT, self._grace_s))

    def _emit(self, envelope: m.FromNode) -> None:
        if self._logs and isinstance(envelope.event, m.Ended):
            self._logs.finish(envelope.attempt_id)
        self._news.put(envelope)
