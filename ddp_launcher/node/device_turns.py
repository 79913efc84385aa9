"""Which job gets which GPUs, among all the sweeps of one machine. This module has no sockets, threads or clock.

Sweeps share only a namespace, in which each name can be held by one process. They hold two kinds of names:

- A card's *lock*. A sweep holds it while any of its jobs uses the card. A job takes all its cards at once or none,
  so two jobs never hold a half each.
- A *ticket*, which shows the other sweeps that a job uses a card or waits for it. No job takes a card for which an
  older job waits, so a large job's cards are not refilled with small jobs as they become free.

The oldest waiting job gives way to nobody, so waiting jobs cannot block each other. A job that spans machines locks
them in the order of their names: see `protocol.node.Locked`.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

_IN_USE = 0  # as `Ticket.renewed_s`
_EXPIRES_S = 10  # so that a sweep which is suspended while it waits keeps no card idle
_TICKET = re.compile(r"ticket/(\d+)/(\w+)/(\w+)/(\d+)/(\d+)/(\d+)", re.ASCII)


class Namespace(Protocol):
    def hold(self, name: str) -> bool:
        """False if the name is held already."""

    def release(self, name: str) -> None: ...

    def names(self) -> Iterable[str]:
        """The names that any process holds."""


class Process(NamedTuple):
    pid: int
    uid: int


class Ticket(NamedTuple):
    since_ms: int  # when the job first asked for a card of this machine
    job: str
    card: str
    renewed_s: int
    pid: int
    uid: int


class Obstacle(NamedTuple):
    """Another sweep uses a device, or has waited longer for it."""

    process: Process
    is_waiting: bool


@dataclass
class Request:
    """One job's demand for devices of one node. `DeviceTurns` keeps the job's progress in the last four fields."""

    job: str  # equal on all the job's nodes, and unlike any other sweep's
    planned: Sequence[str]  # the job needs this many devices, and prefers these
    choices: Mapping[str, str]  # each device that would do, with its card's identity
    taken: tuple[str, ...] = ()
    obstacles: dict[str, Obstacle] = field(default_factory=dict)  # by device, at the last try
    since_ms: int | None = None
    tickets: set[str] = field(default_factory=set)


class DeviceTurns:
    """One sweep's part on one node."""

    def __init__(
        self, namespace: Namespace, process: Process, jobs_per_device: int, find_busy: Callable[[list[str]], set[str]]
    ) -> None:
        """`find_busy` tells on which devices some program computes. Such devices are chosen last."""
        self._namespace, self._process = namespace, process
        self._jobs_per_device, self._find_busy = jobs_per_device, find_busy
        self._jobs: Counter[str] = Counter()  # by card

    def try_to_take(self, request: Request, now_s: float) -> bool:
        """Fills `request.taken`, or queues the job. Call it again until it succeeds, and `release` in any case."""
        job, tickets = _short(request.job), self._read_tickets(now_s)
        if request.since_ms is None:
            # If the job has another node on this machine, it keeps that node's place in the queue. Otherwise it could
            # give way to a job that waits for the very cards which it holds.
            request.since_ms = min((t.since_ms for t in tickets if t.job == job), default=int(now_s * 1000))
        ahead = [
            ticket
            for ticket in tickets
            if (ticket.renewed_s != _IN_USE and (ticket.since_ms, ticket.job) < (request.since_ms, job))
            or (ticket.renewed_s == _IN_USE and ticket.pid != self._process.pid)
        ]
        by_card = {ticket.card: ticket for ticket in sorted(ahead, key=lambda ticket: ticket.renewed_s == _IN_USE)}
        blocked = {name: by_card[_short(card)] for name, card in request.choices.items() if _short(card) in by_card}
        request.obstacles = {
            name: Obstacle(Process(ticket.pid, ticket.uid), ticket.renewed_s != _IN_USE)
            for name, ticket in blocked.items()
            if ticket.pid != self._process.pid
        }
        self._lock(request, [name for name in request.choices if name not in blocked])
        renewed_s = _IN_USE if request.taken else int(now_s) + 1
        cards = {_short(request.choices[name]) for name in request.taken or request.choices}
        self._show(request, [Ticket(request.since_ms, job, card, renewed_s, *self._process) for card in cards])
        return bool(request.taken)

    def release(self, request: Request) -> None:
        """Give back the job's devices, or leave the queue."""
        self._unlock(request, request.taken)
        self._show(request, [])
        request.taken = ()

    def _lock(self, request: Request, candidates: list[str]) -> None:
        needed = len(request.planned)
        load = {name: self._jobs[request.choices[name]] for name in candidates}
        free = [name for name in candidates if load[name] < self._jobs_per_device]
        if len(free) < needed:
            return
        busy = self._find_busy(free) if len(free) > needed else set()
        locked: list[str] = []
        for name in sorted(free, key=lambda name: (load[name] or name in busy, name not in request.planned)):
            card = request.choices[name]
            if len(locked) < needed and (self._jobs[card] or self._namespace.hold(card)):
                self._jobs[card] += 1
                locked.append(name)
        if len(locked) == needed:
            request.taken = tuple(name for name in free if name in locked)
        else:
            self._unlock(request, locked)

    def _unlock(self, request: Request, devices: Iterable[str]) -> None:
        for card in (request.choices[name] for name in devices):
            self._jobs[card] -= 1
            if not self._jobs[card]:
                self._namespace.release(card)

    def _read_tickets(self, now_s: float) -> list[Ticket]:
        found = (match.groups() for match in map(_TICKET.fullmatch, self._namespace.names()) if match)
        tickets = (Ticket(int(since), job, card, *map(int, rest)) for since, job, card, *rest in found)
        return [t for t in tickets if t.renewed_s == _IN_USE or abs(now_s - t.renewed_s) < _EXPIRES_S]

    def _show(self, request: Request, tickets: list[Ticket]) -> None:
        """The new tickets appear before the old ones go, so the job never loses its place."""
        names = {"/".join(["ticket", *map(str, ticket)]) for ticket in tickets}
        request.tickets |= {name for name in names - request.tickets if self._namespace.hold(name)}
        for name in request.tickets - names:
            self._namespace.release(name)
        request.tickets &= names


def _short(text: str) -> str:
    """A socket's name has room for 107 bytes."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]
