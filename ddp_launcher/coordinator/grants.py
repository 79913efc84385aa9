"""Placing jobs where an engine such as Ray grants resources on request. It has no threads or clock."""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ddp_launcher.coordinator.placement import (
    LOOK_AHEAD,
    Capacity,
    Demand,
    Lease,
    Placer,
    Places,
    Room,
    Ticket,
    places_of,
)
from ddp_launcher.protocol.node import NodeInfo

_KEPT_IDLE_S = 2  # how long an idle grant is kept for the sweeper's next job


@dataclass(frozen=True)
class Shape:
    nodes: int
    ranks: int  # this and `devices` are for each node
    devices: int


@dataclass(eq=False)
class Grant:
    shape: Shape
    lease: Lease
    jobs: int = 0  # how many run in this grant now
    idle_since: float | None = None


class GrantPlacer(Placer[Ticket]):
    """A job runs only in a grant of its own shape. A grant serves one job after another, while such jobs wait."""

    def __init__(
        self, n_jobs: int | None, jobs_per_device: int, cpus_per_rank: float, shape_of: Callable[[Demand], Shape]
    ) -> None:
        super().__init__(n_jobs, jobs_per_device, fewest_nodes=1)
        self.is_cluster = True
        self._threads, self._shape_of = max(1, math.floor(cpus_per_rank)), shape_of
        self._grants: list[Grant] = []

    def jobs_per_grant(self, shape: Shape) -> int:
        return self._jobs_per_device if shape.devices else 1

    def add_grant(self, grant: Grant) -> None:
        self._grants.append(grant)

    def missing(self, asked_for: Sequence[Demand]) -> Counter[Shape]:
        """The grants that would let further jobs start now. `asked_for` are the jobs that a search would draw."""
        demands = [demand for _, demand in itertools.islice(self._waiting, LOOK_AHEAD)]
        jobs = Counter(map(self._shape_of, [*demands, *asked_for]))
        most = self._n_jobs - len(self._running) if self._n_jobs else sys.maxsize
        places = Counter({shape: min(count, most) for shape, count in jobs.items()})
        for grant in self._usable_grants(self.set_aside):
            places[grant.shape] -= self.jobs_per_grant(grant.shape) - grant.jobs
        return +Counter({shape: math.ceil(count / self.jobs_per_grant(shape)) for shape, count in places.items()})

    def take_spare(self, now: float) -> list[Grant]:
        """Removes the grants that can go back to the engine: idle for a while, or idle and with a lost node."""
        spare = []
        for grant in self._grants:
            # The engine would only grant a card again that is set aside, in place of a good one.
            is_kept = (self._running or self._waiting) and self._is_whole(grant) and _touches(grant, self.set_aside)
            if not (grant.jobs or is_kept):
                grant.idle_since = now if grant.idle_since is None else grant.idle_since
                if now - grant.idle_since > _KEPT_IDLE_S or not self._is_whole(grant):
                    spare.append(grant)
        self._grants = [grant for grant in self._grants if grant not in spare]
        return spare

    def can_ever_run(self, demand: Demand) -> bool:
        return True  # the cluster may grow

    def fits_without(self, demand: Demand, barred: Places) -> bool:
        return True

    def correct(self, ticket: Ticket, node: str, devices: tuple[str, ...]) -> bool:
        return False  # the engine picks the devices

    def capacity(self, demand: Demand) -> Capacity | None:
        return None

    def room(self, demand: Demand) -> Room:
        return Room()  # what is not granted belongs to the engine

    def threads(self, demand: Demand, node: NodeInfo, jobs: int) -> int:
        return self._threads

    def add_node(self, node: NodeInfo) -> None:
        self.nodes[node.name] = replace(node, chose_devices=True)  # so a job without GPUs sees none
        self._most_passes = sys.maxsize  # a job that waits for the engine must not hold up the others

    def _is_whole(self, grant: Grant) -> bool:
        return all(part.node in self.nodes for part in grant.lease)

    def _usable_grants(self, barred: Places) -> list[Grant]:
        return [grant for grant in self._grants if self._is_whole(grant) and not _touches(grant, barred)]

    def _fit(self, demand: Demand, barred: Places) -> Lease | None:
        shape = self._shape_of(demand)
        fitting = [grant for grant in self._usable_grants(barred) if grant.shape == shape]
        if self._n_jobs:  # after a resize, the grants that so many jobs do not need must fall idle, and go back
            del fitting[math.ceil(self._n_jobs / self.jobs_per_grant(shape)) :]
        best = min(fitting, key=lambda grant: grant.jobs, default=None)
        return best.lease if best and best.jobs < self.jobs_per_grant(shape) else None

    def _count(self, demand: Demand, lease: Lease, step: int) -> None:
        grant = next(grant for grant in self._grants if grant.lease is lease)  # two grants may have equal leases
        grant.jobs, grant.idle_since = grant.jobs + step, None


def _touches(grant: Grant, barred: Places) -> bool:
    places = (place for part in grant.lease for place in places_of(part.node, part.devices))
    return bool(barred) and any(place.is_among(barred) for place in places)
