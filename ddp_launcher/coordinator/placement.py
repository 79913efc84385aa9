"""Which waiting job gets which nodes, devices and port. It has no threads, clock or processes."""

import itertools
import sys
from collections import Counter, deque
from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from ddp_launcher.protocol.node import NodeInfo, NodeShare

Ticket = TypeVar("Ticket", bound=Hashable)  # whatever stands for a job; the placer only hands it back

LOOK_AHEAD = 256  # waiting jobs that one decision looks at; this keeps its cost flat in a long sweep


@dataclass(frozen=True)
class Demand:
    """What a job needs."""

    nproc: int | str | None = None  # None: one rank for each task that mpirun or srun has started on the node
    devices_per_rank: int = 1
    nodes: int | None = None  # None: all
    devices: tuple[str, ...] | None = None  # named in env_set
    port: int | None = None  # named in env_set

    def ranks_on(self, node: NodeInfo) -> int:
        if self.nproc is None or isinstance(self.nproc, int):
            return self.nproc or node.tasks
        devices = node.devices if self.devices is None else self.devices
        if self.nproc == "cpu" or (self.nproc == "auto" and not (devices and self.devices_per_rank)):
            return node.cores
        return len(devices) // max(1, self.devices_per_rank)

    def devices_on(self, node: NodeInfo) -> int:
        if self.devices is not None:
            return len(self.devices)
        return self.ranks_on(node) * self.devices_per_rank if node.devices else 0

    def can_run_on(self, node: NodeInfo) -> bool:
        return self.ranks_on(node) > 0 and (self.devices is not None or self.devices_on(node) <= len(node.devices))


class Place(NamedTuple):
    """One card of a node, or without a `device` the whole node."""

    node: str
    device: str | None = None

    def is_among(self, places: Container["Place"]) -> bool:
        return self in places or Place(self.node) in places

    def name(self, is_cluster: bool) -> str:
        if self.device is None:
            return self.node
        return f"{self.node}:{self.device}" if is_cluster else self.device


Places = frozenset[Place]


def places_of(node: str, devices: tuple[str, ...] | None) -> Places:
    return frozenset(Place(node, device) for device in devices or [None])


@dataclass(frozen=True)
class Part:
    """What a lease holds on one node."""

    node: str
    ranks: int
    devices: tuple[str, ...]
    barred: tuple[str, ...] = ()  # see `NodeShare.barred`


Lease = tuple[Part, ...]


@dataclass(frozen=True, order=True)
class Capacity:
    jobs: int
    reason: str  # why it is not more, in words for the user


class Room(NamedTuple):
    """What a sweep may use beside its running jobs. The timeline counts it as idle."""

    free_devices: tuple[str, ...] = ()  # as users see them
    n_jobs: int | None = None


class Placer(Generic[Ticket]):
    """First come, first served, except that a few small jobs may start ahead of a large one."""

    def __init__(self, n_jobs: int | None, jobs_per_device: int, fewest_nodes: int) -> None:
        self.nodes: dict[str, NodeInfo] = {}  # by name, in the order that they came
        self.limited: NodeInfo | None = None  # the first node whose ulimit has made a job wait
        self.is_cluster = False  # the sweep has, or may get, nodes that can be lost and may not share our disk
        self.waits_for_nodes_s = 0.0  # after a loss, for how long a job that no longer fits stays in the queue
        self.is_waiting_for_nodes = False
        self.set_aside: Places = frozenset()  # only a job that fits nowhere else gets these
        self.last_choices: Places = frozenset()  # among devices that are equally free
        self._n_jobs = n_jobs
        self._highest_n_jobs = n_jobs or sys.maxsize  # so that jobs get no more threads after a resize to fewer jobs
        self._jobs_per_device = jobs_per_device
        self._fewest_nodes = fewest_nodes
        # How many jobs may overtake the first job in the queue, and how many have done so.
        self._most_passes = 2
        self._passes = 0
        self._waiting: deque[tuple[Ticket, Demand]] = deque()
        self._avoided: dict[Ticket, Places] = {}  # by waiting job: where it has failed
        self._running: dict[Ticket, tuple[Demand, Lease]] = {}
        self._device_load: Counter[tuple[str, str]] = Counter()
        self._rank_load: Counter[str] = Counter()
        self._cpu_rank_load: Counter[str] = Counter()
        self._ports: Counter[int | None] = Counter()

    def width(self, demand: Demand) -> int:
        """How many nodes the job spans. A job for all nodes skips a late node that is too small for it."""
        return demand.nodes or max(sum(map(demand.can_run_on, self.nodes.values())), self._fewest_nodes, 1)

    def can_ever_run(self, demand: Demand) -> bool:
        return self.is_waiting_for_nodes or self.has_nodes_for(demand)

    def has_nodes_for(self, demand: Demand) -> bool:
        return sum(map(demand.can_run_on, self.nodes.values())) >= self.width(demand)

    def fits_without(self, demand: Demand, barred: Places) -> bool:
        """Whether the job could run outside these places, once other jobs have ended."""
        fitting = sum(self._devices_outside(demand, node, barred) is not None for node in self.nodes.values())
        return fitting >= self.width(demand)

    def most_at_once(self, demand: Demand) -> int:
        places = sum(self._places(demand, node) for node in self.nodes.values() if demand.can_run_on(node))
        return max(1, min(self._highest_n_jobs, places // self.width(demand)))

    def resize(self, n_jobs: int | None) -> None:
        """Jobs that run keep their leases, even if they are now too many."""
        self._n_jobs, self._highest_n_jobs = n_jobs, max(self._highest_n_jobs, n_jobs or sys.maxsize)

    def capacity(self, demand: Demand) -> Capacity | None:
        """How many such jobs the nodes hold at once. None if only an engine such as Ray can know."""
        if demand.port is not None:
            return Capacity(1, "the jobs set the same MASTER_PORT")
        nodes = [node for node in self.nodes.values() if demand.can_run_on(node)]
        places = [self._jobs_per_device if demand.devices else self._places(demand, node) for node in nodes]
        allowed = [max(1, node.most_ranks // demand.ranks_on(node)) for node in nodes]
        fitting = sum(map(min, places, allowed)) // self.width(demand)
        if fitting < sum(places) // self.width(demand):
            tightest = min(nodes, key=lambda node: node.most_ranks)
            return Capacity(fitting, f"the limit on {tightest.limit} allows no more ranks")
        if any(map(demand.devices_on, nodes)):
            return Capacity(fitting, f"the devices hold no more with jobs_per_device={self._jobs_per_device}")
        return Capacity(fitting, "the nodes hold no more")

    def room(self, demand: Demand) -> Room:
        """For further jobs like this one."""
        nodes = [node for node in self.nodes.values() if demand.devices is None and demand.devices_on(node)]
        places = ((node.name, device) for node in nodes for device in node.devices)
        free = (Place(*each).name(self.is_cluster) for each in places if not self._device_load[each])
        return Room(tuple(free), self._n_jobs)

    def threads(self, demand: Demand, node: NodeInfo, jobs: int) -> int:
        """A rank's fair share of the cores, in a sweep of this many such jobs."""
        at_once = min(jobs, self.most_at_once(demand))
        on_this_node = -(-at_once * self.width(demand) // max(1, len(self.nodes)))
        return max(1, node.cores // max(1, on_this_node * demand.ranks_on(node)))

    def shares(self, demand: Demand, lease: Lease, jobs: int) -> dict[str, NodeShare]:
        """What each node of a lease has to run."""
        shares, first = {}, 0
        first_to_lock = min((part.node for part in lease if part.devices), default=None)
        for group_rank, part in enumerate(lease):
            node = self.nodes[part.node]
            has_devices = node.devices or node.chose_devices or demand.devices is not None
            shares[part.node] = NodeShare(
                group_rank=group_rank,
                group_world_size=len(lease),
                ranks=range(first, first + part.ranks),
                world_size=sum(each.ranks for each in lease),
                devices=part.devices if has_devices else None,
                threads=self.threads(demand, node, jobs),
                waits_for_turn=bool(part.devices) and part.node != first_to_lock,
                barred=part.barred,
            )
            first += part.ranks
        return shares

    def _places(self, demand: Demand, node: NodeInfo) -> int:
        """How many such jobs fit on the empty node."""
        if needed := demand.devices_on(node):
            return max(len(node.devices), needed) * self._jobs_per_device // needed
        return self._n_jobs or max(1, node.cores // demand.ranks_on(node))

    def add(self, ticket: Ticket, demand: Demand, *, first: bool = False, avoids: Places = frozenset()) -> None:
        """The job gets a place that it `avoids` only if no other job in the queue can use that."""
        if avoids and self.fits_without(demand, avoids):
            self._avoided[ticket] = avoids
        (self._waiting.appendleft if first else self._waiting.append)((ticket, demand))

    def remove(self, ticket: Ticket) -> None:
        self._waiting = deque(entry for entry in self._waiting if entry[0] != ticket)
        self._avoided.pop(ticket, None)

    def has_room(self, demand: Demand) -> bool:
        """Whether such a job would start at once, without overtaking any in the queue."""
        return not (self._waiting or self._is_full) and self._fit(demand, self._barred_for(demand)) is not None

    @property
    def _is_full(self) -> bool:
        return bool(self._n_jobs and len(self._running) >= self._n_jobs)

    def take(self) -> tuple[Ticket, Lease] | None:
        """The next job that can start now."""
        if (found := self._next()) is None:
            return None
        position, lease = found
        ticket, demand = self._waiting[position]
        del self._waiting[position]
        self._avoided.pop(ticket, None)
        self._passes = self._passes + 1 if position else 0
        self._running[ticket] = demand, lease
        self._count(demand, lease, +1)
        return ticket, lease

    def _next(self) -> tuple[int, Lease] | None:
        if self._is_full:
            return None
        reach = LOOK_AHEAD if self._passes < self._most_passes else 1
        tried = set()
        for avoided_by in (self._avoided, {}) if self._avoided else ({},):
            for position, (ticket, demand) in enumerate(itertools.islice(self._waiting, reach)):
                if (wish := (demand, avoided_by.get(ticket, frozenset()))) not in tried:
                    tried.add(wish)
                    if lease := self._fit(demand, self._barred_for(demand) | wish[1]):
                        return position, lease
        return None

    def _barred_for(self, demand: Demand) -> Places:
        return self.set_aside if self.set_aside and self.fits_without(demand, self.set_aside) else frozenset()

    def correct(self, ticket: Ticket, node: str, devices: tuple[str, ...]) -> bool:
        """Notes which devices a node has really given the job. Returns whether they differ from the planned ones."""
        demand, planned = self._running[ticket]
        lease = tuple(replace(part, devices=devices) if part.node == node else part for part in planned)
        if lease != planned:
            self._count(demand, planned, -1)
            self._count(demand, lease, +1)
            self._running[ticket] = demand, lease
        return lease != planned

    def release(self, ticket: Ticket) -> None:
        self._count(*self._running.pop(ticket), -1)

    def add_node(self, node: NodeInfo) -> None:
        self.nodes[node.name] = node
        self.is_cluster |= len(self.nodes) > 1
        slots = sum(len(each.devices) * self._jobs_per_device or each.cores for each in self.nodes.values())
        self._most_passes = max(2, slots)

    def remove_node(self, name: str) -> list[Ticket]:
        self.nodes.pop(name, None)
        return self.take_stranded()

    def take_stranded(self) -> list[Ticket]:
        """Removes the queued jobs that no longer fit on the nodes, and returns them."""
        stranded = [ticket for ticket, demand in self._waiting if not self.can_ever_run(demand)]
        self._waiting = deque(entry for entry in self._waiting if self.can_ever_run(entry[1]))
        return stranded

    def clear(self) -> list[Ticket]:
        tickets = [ticket for ticket, _ in self._waiting]
        self._waiting.clear()
        return tickets

    def _count(self, demand: Demand, lease: Lease, step: int) -> None:
        self._ports[demand.port] += step
        for part in lease:
            self._rank_load[part.node] += step * part.ranks
            self._cpu_rank_load[part.node] += 0 if part.devices else step * part.ranks
            for device in part.devices:
                self._device_load[part.node, device] += step

    def _fit(self, demand: Demand, barred: Places) -> Lease | None:
        if demand.port is not None and self._ports[demand.port]:
            return None
        least_loaded = sorted(self.nodes, key=lambda name: self._rank_load[name] / self.nodes[name].cores)
        fitting = filter(None, (self._fit_on(demand, name, barred) for name in least_loaded))
        fitting = filter(self._is_within_limit, fitting)
        parts = {part.node: part for part in itertools.islice(fitting, self.width(demand))}
        return tuple(parts[name] for name in self.nodes if name in parts) if len(parts) == self.width(demand) else None

    def _is_within_limit(self, part: Part) -> bool:
        """Checks the node's limit on processes and open files. A job that would be alone on the node may always try."""
        node, busy = self.nodes[part.node], self._rank_load[part.node]
        if busy and busy + part.ranks > node.most_ranks:
            self.limited = self.limited or node
            return False
        return True

    def _devices_outside(self, demand: Demand, node: NodeInfo, barred: Places) -> list[str] | None:
        """The node's devices that the job may get. None if they are too few, or the node itself is barred."""
        pool = [device for device in demand.devices or node.devices if (node.name, device) not in barred]
        is_usable = demand.can_run_on(node) and Place(node.name) not in barred and len(pool) >= demand.devices_on(node)
        return pool if is_usable else None

    def _fit_on(self, demand: Demand, name: str, barred: Places) -> Part | None:
        node = self.nodes[name]
        if (pool := self._devices_outside(demand, node, barred)) is None:
            return None
        ranks, needed = demand.ranks_on(node), demand.devices_on(node)
        if not needed:
            busy = self._cpu_rank_load[name]
            return Part(name, ranks, ()) if self._n_jobs or not busy or busy + ranks <= node.cores else None
        chosen = sorted(pool, key=lambda each: (self._device_load[name, each], (name, each) in self.last_choices))
        del chosen[needed:]
        if self._device_load[name, chosen[-1]] >= self._jobs_per_device:
            return None
        devices = tuple(device for device in pool if device in chosen)
        return Part(name, ranks, devices, tuple(device for device in node.devices if (name, device) in barred))
