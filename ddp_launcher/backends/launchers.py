"""The backend whose nodes are launchers: this one alone, or with the peers that were started beside it."""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ddp_launcher.backends.peers import members
from ddp_launcher.backends.peers.banner import describe_cluster
from ddp_launcher.backends.peers.engine_watch import end_with_engine
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.coordinator.inputs import NodeAdded, NodeEvent
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.node import MakeNode
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.peers import Finish, Member
from ddp_launcher.report.console import Console
from ddp_launcher.settings import schema
from ddp_launcher.sweep.loop import Loop

if TYPE_CHECKING:
    from ddp_launcher.backends.peers.leader import Followers

log = logging.getLogger(__name__)


class Launchers:
    def __init__(
        self,
        plan: Plan,
        settings: schema.SweepSettings,
        explicit: Mapping[str, Any],
        options: Sequence[str],
        make_node: MakeNode,
        environ: Mapping[str, str],
        console: Console,
        resources: contextlib.ExitStack,
        on_follow: Callable[[], None],
    ) -> None:
        """A follower joins, calls `on_follow`, and never returns. `options` are those of `hydra-ddp run`."""
        self._plan, self._settings, self._resources = plan, settings, resources
        self._make_node = make_node
        if plan.task:
            end_with_engine(plan.task)
        me = members.describe_self(plan, settings, environ, options)
        self._followers = self._join(me, console, on_follow) if plan.most > 1 else None
        self._served = members.form_nodes(self._followers.members if self._followers else [me])
        self._nodes = [orders.info for orders in self._served.values()]
        if banner := describe_cluster(plan, self._nodes, schema.cluster_sources(explicit, os.environ), os.environ):
            log.info(banner)
        self.job_defaults: Mapping[str, Any] = {}
        self.lacking_variables: Mapping[str, str] = {}
        self.placer: Placer[JobState] = Placer(settings.n_jobs, settings.jobs_per_device, self._fewest_nodes(explicit))
        self.placer.is_cluster = len(self._nodes) > 1 or plan.takes_late_nodes
        self.placer.waits_for_nodes_s = plan.join_timeout_s if plan.takes_late_nodes else 0

    def nodes_for(self, demand: Demand) -> list[m.NodeInfo]:
        return self._nodes

    def connect(self, loop: Loop, folder: SweepFolder) -> None:
        own = self._served[0]
        members.take_cpus(own)
        node = self._make_node(own.info, lambda news: loop.post(NodeEvent(own.info.name, news)), loop.crash)
        self._resources.callback(node.close, m.Stop(StopReason.INTERRUPT, self._settings.grace_s))
        loop.post(NodeAdded(own.info, node.send))
        if self._followers:
            self._followers.connect(loop, self._served)

    def _join(self, me: Member, console: Console, on_follow: Callable[[], None]) -> "Followers":
        # Here, since these modules import torch, which an app on one machine may never need.
        from ddp_launcher.backends.peers.follower import Follower
        from ddp_launcher.backends.peers.join import join
        from ddp_launcher.backends.peers.link import Link

        joined = join(self._plan, me)
        if isinstance(joined, Link):
            on_follow()
            Follower(self._plan, joined, self._make_node, console, self._settings.grace_s).run()
        self._resources.push(lambda kind, error, traceback: joined.finish(_finish_for(error)))
        return joined

    def _fewest_nodes(self, explicit: Mapping[str, Any]) -> int:
        """How far a job on all nodes may shrink when some are lost."""
        count = len(self._nodes)
        if self._settings.nnodes is None or self._plan.most == 1:
            return count
        fewest, most = self._settings.nnodes
        if not fewest <= count <= most:
            raise LauncherError(
                f"{schema.given('nnodes', explicit, os.environ)}, but the tasks run on {count} node(s). Leave it out, "
                "or set hydra.launcher.nodes_per_job for smaller jobs."
            )
        return fewest


def _finish_for(error: BaseException | None) -> Finish:
    if error is None:
        return Finish(0, "")
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return Finish(error.code, "The leader was stopped.")
    return Finish(1, f"The sweep failed at the leader: {type(error).__name__}: {error}")
