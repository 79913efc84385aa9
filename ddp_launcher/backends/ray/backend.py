"""The driver's side: asking Ray for the placement groups that waiting jobs need, and giving back idle groups."""

import contextlib
import functools
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Mapping
from typing import Any

import ray

from ddp_launcher.backends.ray.agents import Agents
from ddp_launcher.backends.ray.group import GroupRequest, count_fitting, node_totals
from ddp_launcher.coordinator.events import GrantsReviewed
from ddp_launcher.coordinator.grants import Grant, GrantPlacer, Shape
from ddp_launcher.coordinator.inputs import ReviewGrants, WarnOnce
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.protocol.program import Program
from ddp_launcher.settings.backends import RaySettings
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.settings.variables import is_of_machine
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_REVIEW_EVERY_S = 0.05
_MOST_PENDING = 64  # placement groups of each shape; further groups are requested as these are granted
_HAVE_SETTINGS = {"CPU": "hydra.launcher.cpus_per_rank", "GPU": "hydra.launcher.devices_per_rank and jobs_per_device"}


class RayCluster:
    def __init__(
        self, own: RaySettings, settings: SweepSettings, program: Program, resources: contextlib.ExitStack
    ) -> None:
        if settings.devices is not None:
            raise LauncherError(
                f"hydra.launcher.devices=[{','.join(settings.devices)}] does not go with hydra/launcher=ddp_ray, where "
                "Ray picks the GPUs. Leave it out, or run on the CPU with hydra.launcher.devices_per_rank=0."
            )
        if name := next((name for name in own.resources or () if name in _HAVE_SETTINGS), None):
            raise LauncherError(f"hydra.launcher.resources may not name {name}. Use {_HAVE_SETTINGS[name]}.")
        self._own, self._settings, self._program, self._resources = own, settings, program, resources
        _connect(own, resources)
        self._totals = totals = node_totals()
        self._shape = functools.cache(self._work_out_shape)
        self._gpus, self._cpus = (int(max(total.get(name, 0) for total in totals)) for name in ("GPU", "CPU"))
        sums = (f"{sum(total.get(name, 0) for total in totals):g} {name}s" for name in ("CPU", "GPU"))
        log.info(f"Connected to Ray: {len(totals)} node(s) with {' and '.join(sums)}")
        if not self._gpus:
            log.info("Jobs ask Ray for no GPU, unless hydra.launcher.devices_per_rank is set.")
        self.job_defaults: Mapping[str, Any] = {"devices_per_rank": min(1, self._gpus)}
        given = ray.get_runtime_context().runtime_env.get("env_vars", {})
        self.lacking_variables: Mapping[str, str] = {
            name: text for name, text in os.environ.items() if not (name in given or is_of_machine(name))
        }
        self._grants = GrantPlacer[JobState](settings.n_jobs, settings.jobs_per_device, own.cpus_per_rank, self._shape)
        self.placer: Placer[JobState] = self._grants
        # Each request has a thread, which puts Ray's grant here, and None at its end.
        self._answers: Inbox[tuple[GroupRequest, Grant | None]] = Inbox()
        # Only the thread of `_keep_reviewing` changes the next three fields.
        self._pending: list[GroupRequest] = []
        self._granted: dict[Grant, GroupRequest] = {}
        self._threads: list[threading.Thread] = []
        self._reviews: Inbox[GrantsReviewed | None] = Inbox()

    def _work_out_shape(self, demand: Demand) -> Shape:
        """`all` is counted on the cluster as it was at the start, and `gpu` and `cpu` on its largest node."""
        cores = math.floor(self._cpus / self._own.cpus_per_rank)
        ranks = demand.ranks_on(NodeInfo("", tuple(map(str, range(self._gpus))), cores, 1, ""))
        needs = {"CPU": ranks * self._own.cpus_per_rank, "GPU": (devices := ranks * demand.devices_per_rank)}
        return Shape(demand.nodes or count_fitting(self._totals, needs) or 1, ranks, devices)

    def nodes_for(self, demand: Demand) -> list[NodeInfo]:
        """Made-up nodes that fit the job exactly, since the cluster may grow."""
        if demand.devices is not None:
            raise LauncherError(
                "hydra.job.env_set may name no devices under hydra/launcher=ddp_ray, where Ray picks the GPUs. "
                "Use hydra.launcher.devices_per_rank."
            )
        if not (shape := self._shape(demand)).ranks:
            raise LauncherError(
                f"hydra.launcher.nproc_per_node={demand.nproc} finds none on the nodes that Ray has now. Give a number."
            )
        return [NodeInfo("", tuple(map(str, range(shape.devices))), shape.ranks, 1, "", is_real=False)] * shape.nodes

    def connect(self, loop: Loop, folder: SweepFolder) -> None:
        self._loop = loop
        self._agents = Agents(loop, self._program, self._settings, folder)
        loop.subscribe(lambda event: self._reviews.put(event) if isinstance(event, GrantsReviewed) else None)
        self._resources.callback(self._close, start_thread(self._keep_reviewing))

    def _keep_reviewing(self) -> None:
        """Tells the coordinator what Ray has granted, and learns in return which groups are missing or spare."""
        try:
            while True:
                granted = self._take_grants()
                self._loop.post(ReviewGrants(granted))
                if (review := self._reviews.get()) is None:
                    return
                # If the coordinator has given up a node, end its agent, so that the next grant there gets a new one.
                for name in {part.node for grant in granted for part in grant.lease} - review.nodes:
                    start_thread(self._agents.end, name)
                self._adjust_requests(review)
        except BaseException as error:
            self._loop.crash(error)

    def _take_grants(self) -> list[Grant]:
        """Waits a moment for Ray to grant a pending request."""
        granted: list[Grant] = []
        with contextlib.suppress(queue.Empty):
            while True:
                request, grant = self._answers.get(timeout=0 if granted else _REVIEW_EVERY_S)
                if request in self._pending:
                    self._pending.remove(request)  # without a grant, its node was lost, and the review asks again
                    if grant:
                        self._granted[grant] = request
                        granted.append(grant)
        return granted

    def _adjust_requests(self, review: GrantsReviewed) -> None:
        for grant in review.spare:
            self._granted.pop(grant).give_back()
        missing = review.missing
        for request in list(self._pending):  # the oldest stay, since Ray may have granted them already
            missing[request.shape] -= 1
            if missing[request.shape] < 0:
                self._pending.remove(request)
                request.give_back()
        for shape, count in (+missing).items():
            for _ in range(min(count, _MOST_PENDING - sum(request.shape == shape for request in self._pending))):
                self._pending.append(request := GroupRequest(shape, self._bundle(shape), self._agents))
                self._threads = [thread for thread in self._threads if thread.is_alive()]
                self._threads.append(start_thread(self._hold, request))

    def _bundle(self, shape: Shape) -> dict[str, float]:
        ranks = shape.ranks * self._grants.jobs_per_grant(shape)
        each = {"CPU": self._own.cpus_per_rank, **(self._own.resources or {})}
        bundle = {"GPU": shape.devices, **{name: amount * ranks for name, amount in each.items()}}
        return {name: amount for name, amount in sorted(bundle.items()) if amount}

    def _hold(self, request: GroupRequest) -> None:
        def explain_delay(text: str) -> None:
            if all(grant.shape != request.shape for grant in list(self._granted)):  # else it waits for our own jobs
                self._loop.post(WarnOnce(text, text))

        try:
            request.hold(explain_delay, lambda grant: self._answers.put((request, grant)))
        except BaseException as error:
            self._loop.crash(error)
        self._answers.put((request, None))

    def _close(self, reviewer: threading.Thread) -> None:
        self._reviews.put(None)
        reviewer.join()
        self._agents.close()
        for request in [*self._pending, *self._granted.values()]:
            request.give_back()
        deadline = time.monotonic() + 5  # Ray frees the groups when the driver exits anyway
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


def _connect(own: RaySettings, resources: contextlib.ExitStack) -> None:
    if ray.is_initialized():
        if own.ray_address or own.runtime_env:
            raise LauncherError(
                "The script has called ray.init(), so hydra.launcher.ray_address and runtime_env would have no effect. "
                "Drop that call, or those settings."
            )
        return
    try:
        # With an address, Ray never starts a cluster of its own. "auto" reads RAY_ADDRESS, then looks on this machine.
        ray.init(own.ray_address or "auto", runtime_env=own.runtime_env, logging_level=logging.WARNING)
    except ConnectionError as error:
        raise LauncherError(
            f"No Ray cluster answers ({error}). Start one with `ray start --head`, and add nodes with "
            "`ray start --address=HOST:6379`. Or name one in hydra.launcher.ray_address or RAY_ADDRESS."
        ) from None
    except (ValueError, TypeError, ray.exceptions.RayError) as error:
        raise LauncherError(f"Ray refuses hydra.launcher.ray_address or runtime_env: {error}") from None
    resources.callback(ray.shutdown)
