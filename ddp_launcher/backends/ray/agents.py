"""The driver's handles on its agents: one actor on each Ray node where the sweep holds something."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ddp_launcher.backends.ray.agent import Agent, Orders
from ddp_launcher.backends.ray.logs import LogPiece
from ddp_launcher.coordinator.inputs import NodeAdded, NodeDropped, NodeEvent, NodeLost, WarnOnce
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.shipping import without_installed_paths
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.store.sweep_folder import SweepFolder
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_KEPT_IDLE_S = 20  # an agent holds no resources, but it keeps the autoscaler from taking its node away
_CLOSING_S = 10


class NodeGone(Exception):
    pass


class _Link:
    def __init__(self, actor: Any, info: m.NodeInfo) -> None:
        self.actor, self.info = actor, info
        self.outbox: Inbox[m.ToNode | None] = Inbox()
        self.started = threading.Event()  # or has failed to
        self.is_gone = False
        self.users = self.uses = 0


class Agents:
    def __init__(self, loop: Loop, program: Program, settings: SweepSettings, folder: SweepFolder) -> None:
        self._loop, self._grace_s = loop, settings.grace_s
        has_working_dir = "working_dir" in ray.get_runtime_context().runtime_env
        if has_working_dir:
            log.warning(_IN_RAYS_COPY)
        settings = replace(settings, lock_devices=False)  # Ray keeps sweeps apart
        orders = Orders(without_installed_paths(program), settings, folder.dir, folder.info, has_working_dir)
        self._orders = ray.put(orders)
        self._links: dict[str, _Link] = {}  # by Ray's node id
        self._names: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._is_closed = False

    @contextlib.contextmanager
    def serving(self, node_id: str) -> Iterator[str]:
        """Gives the node's name, once the coordinator has it."""
        with self._lock:
            if self._is_closed:
                raise NodeGone
            if node_id not in self._links or self._links[node_id].is_gone:
                self._links[node_id] = self._start(node_id)
            link = self._links[node_id]
            link.users, link.uses = link.users + 1, link.uses + 1
        try:
            link.started.wait()
            if link.is_gone:
                raise NodeGone
            yield link.info.name
        finally:
            with self._lock:
                link.users -= 1
                timer = threading.Timer(_KEPT_IDLE_S, self._end_if_idle, (link, link.uses))
            timer.daemon = True
            timer.start()

    def end(self, name: str | None = None) -> None:
        """Without a name, all of them."""
        with self._lock:
            links = [link for link in self._links.values() if name in (None, link.info.name) and not link.is_gone]
            for link in links:
                link.is_gone = True
        self._end(links)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self.end()

    def _start(self, node_id: str) -> _Link:
        node = _find_node(node_id)
        if node is None:
            raise NodeGone
        host = node["NodeManagerHostname"]
        self._names[host] += 1  # a name is never used twice, so a grant cannot outlive its agent
        name = host if self._names[host] == 1 else f"{host}#{self._names[host]}"
        info = m.NodeInfo(name, (), int(node["Resources"].get("CPU", 1)), 1, node["NodeManagerAddress"])
        # Two calls at once: one brings commands, and one waits for events.
        actor = ray.remote(num_cpus=0, max_concurrency=2)(Agent).options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
        )
        link = _Link(actor.remote(self._orders, info), info)
        start_thread(self._read, link, node_id)
        return link

    def _read(self, link: _Link, node_id: str) -> None:
        name = link.info.name
        try:
            if not ray.get(link.actor.sees_sweep_folder.remote()):
                self._loop.post(WarnOnce("not shared", _NOT_SHARED.format(name)))
            self._loop.post(NodeAdded(link.info, link.outbox.put))
            link.started.set()
            start_thread(self._write, link)
            while True:
                for news in ray.get(link.actor.events.remote()):
                    if isinstance(news, LogPiece):
                        news.save()
                    else:
                        self._loop.post(NodeEvent(name, news))
        except Exception as error:
            was_ended, link.is_gone = link.is_gone, True
            if was_ended:
                return
            if link.started.is_set():
                self._loop.post(NodeLost(name, f"was lost: {str(error).strip().splitlines()[-1]}"))
                ray.kill(link.actor)
            elif _find_node(node_id):
                self._loop.crash(LauncherError(_CANNOT_START.format(name, error)))
        finally:
            link.started.set()
            link.outbox.put(None)

    def _write(self, link: _Link) -> None:
        """One call at a time, which keeps the order."""
        with contextlib.suppress(ray.exceptions.RayError):  # the reader reports it
            while batch := [link.outbox.get(), *(link.outbox.get() for _ in range(link.outbox.qsize()))]:
                if None in batch:
                    return
                ray.get(link.actor.send.remote(batch))

    def _end_if_idle(self, link: _Link, uses: int) -> None:
        with self._lock:
            if link.users or link.uses != uses or link.is_gone:
                return
            link.is_gone = True
        self._loop.post(NodeDropped(link.info.name))
        self._end([link])

    def _end(self, links: list[_Link]) -> None:
        if closing := [link.actor.close.remote() for link in links if link.started.is_set()]:
            ray.wait(closing, num_returns=len(closing), timeout=self._grace_s + _CLOSING_S)
        for link in links:
            ray.kill(link.actor)


def _find_node(node_id: str) -> dict[str, Any] | None:
    nodes: list[dict[str, Any]] = ray.nodes()
    return next((node for node in nodes if node["NodeID"] == node_id and node["Alive"]), None)


_NOT_SHARED = (
    "Node {} does not see the sweep's folder. Logs and metrics are brought here, but files that jobs write, such as "
    "checkpoints, stay on the node at the same path. To keep them, put hydra.sweep.dir on shared storage."
)
_IN_RAYS_COPY = (
    "Ranks work in Ray's copy of working_dir, which Ray deletes later. Save into the job's folder, and under "
    "`ray job submit`, give hydra.sweep.dir an absolute path."
)
_CANNOT_START = (
    "Ray's node {} cannot run jobs. It needs this version of hydra-ddp-launcher, installed or in "
    "hydra.launcher.runtime_env, and must be able to create hydra.sweep.dir.\n{}"
)
