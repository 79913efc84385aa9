"""The driver's links to its agents. Each Ray node that holds part of a placement group has one agent."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ddp_launcher.backends.ray import files
from ddp_launcher.backends.ray.agent import Agent, AgentSetup
from ddp_launcher.coordinator.inputs import NodeAdded, NodeDropped, NodeEvent, NodeLost, WarnOnce
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.program.shipping import without_installed_paths
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.agent import FilePiece, FromAgent, LogPiece, ToAgent
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_KEPT_IDLE_S = 20  # an agent holds no resources, but the autoscaler does not remove a node that has one
_CLOSING_S = 10  # for an agent to close, on top of the ranks' grace period


class NodeGone(Exception):
    pass


class _Link:
    def __init__(self, actor: Any, info: m.NodeInfo) -> None:
        self.actor, self.info = actor, info
        self.outbox: Inbox[ToAgent | None] = Inbox()  # None ends the writing thread
        self.started = threading.Event()  # also set if the agent has failed to start
        self.is_gone = False
        self.groups = self.groups_ever = 0  # the placement groups that use it


class Agents:
    def __init__(self, loop: Loop, program: Program, settings: SweepSettings, folder: SweepFolder) -> None:
        self._loop, self._grace_s = loop, settings.grace_s
        has_working_dir = "working_dir" in ray.get_runtime_context().runtime_env
        files.refuse_temporary(folder.dir)
        if has_working_dir:
            log.info(f"Ranks work in a copy of working_dir below {folder.dir / files.WORKING_DIRS}")
        settings = replace(settings, lock_devices=False)  # Ray keeps sweeps apart
        program = without_installed_paths(program)
        self._setup = ray.put(
            AgentSetup(program, settings, folder.dir, folder.info.started_at if folder.info else None, has_working_dir)
        )
        self._links: dict[str, _Link] = {}  # by Ray's node id
        self._names: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._is_closed = False

    @contextlib.contextmanager
    def serving(self, node_id: str) -> Iterator[str]:
        """Keeps an agent on the node. Yields the node's name, once the coordinator has been told of it."""
        with self._lock:
            if self._is_closed:
                raise NodeGone
            if node_id not in self._links or self._links[node_id].is_gone:
                self._links[node_id] = self._start(node_id)
            link = self._links[node_id]
            link.groups, link.groups_ever = link.groups + 1, link.groups_ever + 1
        try:
            link.started.wait()
            if link.is_gone:
                raise NodeGone
            yield link.info.name
        finally:
            with self._lock:
                link.groups -= 1
                timer = threading.Timer(_KEPT_IDLE_S, self._end_if_idle, (link, link.groups_ever))
            timer.daemon = True
            timer.start()

    def end(self, name: str | None = None) -> None:
        """Ends the agent of the named node, or all agents."""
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
        link = _Link(actor.remote(self._setup, info), info)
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
                for event in ray.get(link.actor.events.remote()):
                    try:
                        self._receive(name, event)
                    except OSError as error:
                        self._loop.post(WarnOnce("not saved", f"Some of the jobs' files are only on {name}: {error}"))
        except Exception as error:
            was_ended, link.is_gone = link.is_gone, True
            if was_ended:
                return
            if isinstance(error, ray.exceptions.OutOfMemoryError):
                self._loop.post(WarnOnce("memory", f"Node {name} {_OUT_OF_MEMORY}. Ray says:\n{error}"))
                self._loop.post(NodeLost(name, _OUT_OF_MEMORY, are_jobs_at_fault=True))
            elif link.started.is_set():
                self._loop.post(NodeLost(name, f"was lost: {str(error).strip().splitlines()[-1]}"))
                ray.kill(link.actor)
            elif _find_node(node_id):
                self._loop.crash(LauncherError(_CANNOT_START.format(name, error)))
        finally:
            link.started.set()
            link.outbox.put(None)

    def _receive(self, name: str, event: FromAgent) -> None:
        match event:
            case m.FromNode():
                self._loop.post(NodeEvent(name, event))
            case LogPiece():
                files.save_log(event)
            case FilePiece():
                files.save_file(event, name)
            case _:
                assert_never(event)

    def _write(self, link: _Link) -> None:
        """Makes one call at a time, so that the commands arrive in order."""
        with contextlib.suppress(ray.exceptions.RayError):  # `_read` gets the same error, and reports it
            while batch := [link.outbox.get(), *(link.outbox.get() for _ in range(link.outbox.qsize()))]:
                if None in batch:
                    return
                ray.get(link.actor.send.remote(batch))

    def _end_if_idle(self, link: _Link, groups_ever: int) -> None:
        with self._lock:
            if link.groups or link.groups_ever != groups_ever or link.is_gone:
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
    "Node {} does not see the sweep's folder. Each job's own folder is brought here when the job ends, and files "
    "that it writes elsewhere stay on the node. A retry on another node finds no checkpoint."
)
_OUT_OF_MEMORY = (
    "ran out of memory, so Ray killed all its jobs. Lower hydra.launcher.n_jobs, or reserve memory for each rank in "
    "hydra.launcher.resources"
)
_CANNOT_START = (
    "Ray's node {} cannot run jobs. It needs this version of hydra-ddp-launcher, installed or in "
    "hydra.launcher.runtime_env, and must be able to create hydra.sweep.dir.\n{}"
)
