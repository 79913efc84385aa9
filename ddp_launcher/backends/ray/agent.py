"""The actor that runs our `Node` on a Ray node. It reserves nothing itself: placement groups reserve for its jobs."""

import os
import queue
import time
from dataclasses import dataclass
from pathlib import Path

import ray

from ddp_launcher.backends.ray.files import FileSender, lasting_copy
from ddp_launcher.backends.ray.files_first import FilesFirst
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.node import Node
from ddp_launcher.program.shipping import settle_in
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.agent import FilePiece, FromAgent, LogPiece, ToAgent
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.system.inbox import Inbox

_MOST_EVENTS_PER_CALL = 256
_MOST_WAITING_PIECES = 16  # so that a checkpoint is never in memory whole
_LONGEST_WAIT_S = 5


@dataclass(frozen=True)
class AgentSetup:
    program: Program
    settings: SweepSettings
    sweep_dir: Path
    started_at: float | None  # a node that reads this in the sweep's info shares the driver's disk
    has_working_dir: bool


class Agent:
    def __init__(self, setup: AgentSetup, info: m.NodeInfo) -> None:
        self._grace_s = setup.settings.grace_s
        self._outbox: Inbox[FromAgent | BaseException] = Inbox()
        has_shared_disk = read_info(setup.sweep_dir).started_at == setup.started_at
        self._files_first = None if has_shared_disk else FilesFirst(FileSender(self._send_piece), self._outbox.put)
        setup.sweep_dir.mkdir(parents=True, exist_ok=True)
        cwd = str(lasting_copy(Path.cwd(), setup.sweep_dir)) if setup.has_working_dir else None
        program = settle_in(setup.program, setup.sweep_dir / ".ddp" / "project" / info.name, cwd)
        environ = dict(os.environ)
        if "OMP_NUM_THREADS" not in ray.get_runtime_context().runtime_env.get("env_vars", {}):
            environ.pop("OMP_NUM_THREADS", None)  # Ray has set it for this actor, and not for the ranks
        emit = self._files_first.emit if self._files_first else self._outbox.put
        self._node = Node(program, setup.settings, environ, info, emit, self._outbox.put)

    def sees_sweep_folder(self) -> bool:
        return self._files_first is None

    def send(self, commands: list[ToAgent]) -> None:
        for envelope in commands:
            if self._files_first:
                try:
                    self._files_first.note_command(envelope)
                except OSError as error:
                    self._outbox.put(error)
                    return
            self._node.send(envelope)

    def events(self) -> list[FromAgent]:
        """Waits a while for the first event."""
        try:
            batch = [self._outbox.get(timeout=_LONGEST_WAIT_S)]
        except queue.Empty:
            return []
        batch += [self._outbox.get() for _ in range(min(self._outbox.qsize(), _MOST_EVENTS_PER_CALL))]
        for event in batch:
            if isinstance(event, BaseException):  # a fault in the node's own code
                raise event
        return [event for event in batch if not isinstance(event, BaseException)]

    def close(self) -> None:
        self._node.close(m.Stop(StopReason.INTERRUPT, self._grace_s))

    def _send_piece(self, piece: LogPiece | FilePiece) -> None:
        while isinstance(piece, FilePiece) and self._outbox.qsize() > _MOST_WAITING_PIECES:
            time.sleep(0.005)
        self._outbox.put(piece)
