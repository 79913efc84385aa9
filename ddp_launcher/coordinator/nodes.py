"""The sweep's nodes, here or elsewhere, and the way of their events to the attempts."""

import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Protocol

from ddp_launcher import protocol as m
from ddp_launcher.system.network import LOOPBACK

Deliver = Callable[[tuple[int, m.Event]], None]


class Node(Protocol):
    def send(self, attempt_id: int, command: m.Command) -> None: ...


class Nodes:
    def __init__(self, infos: list[m.NodeInfo]) -> None:
        self.infos = infos
        self.on_lost: Callable[[int, str], None] = lambda index, reason: None
        self._nodes: list[Node] = []
        self._lost: dict[int, m.Ended] = {}
        self._subscribers: dict[int, tuple[Collection[int], Deliver]] = {}
        self._ids = itertools.count()
        self._lock = threading.RLock()

    def attach(self, node: Node) -> None:
        """In the order of `infos`."""
        self._nodes.append(node)

    def name(self, index: int) -> str:
        return self.infos[index].name

    def where(self, index: int) -> str:
        return f" on {self.name(index)}" if len(self.infos) > 1 else ""

    def address(self, index: int, *, alone: bool) -> str:
        return LOOPBACK if alone else self.infos[index].address

    def send(self, index: int, attempt_id: int, command: m.Command) -> None:
        if index not in self._lost:
            self._nodes[index].send(attempt_id, command)

    def broadcast(self, command: m.Signal) -> None:
        for index in range(len(self._nodes)):
            self.send(index, -1, command)

    @contextmanager
    def subscription(self, indexes: Collection[int], deliver: Deliver) -> Iterator[int]:
        """Gives a new attempt id. A node that is or gets lost ends its part of the attempt."""
        with self._lock:
            attempt_id = next(self._ids)
            self._subscribers[attempt_id] = indexes, deliver
            for index in self._lost.keys() & indexes:
                deliver((index, self._lost[index]))
        try:
            yield attempt_id
        finally:
            with self._lock:
                del self._subscribers[attempt_id]

    def emit(self, index: int, attempt_id: int, event: m.Event) -> None:
        if isinstance(event, m.Ended) and event.node_lost:
            self.on_lost(index, event.problem or "")  # it is leaving: no new jobs, though others may still be saving
        if subscriber := self._subscribers.get(attempt_id):
            subscriber[1]((index, event))

    def lose(self, index: int, reason: str) -> None:
        # The scheduler first, so that a retry is not placed on this node.
        self.on_lost(index, reason)
        with self._lock:
            self._lost[index] = m.Ended(reason, node_lost=True)
            for indexes, deliver in self._subscribers.values():
                if index in indexes:
                    deliver((index, self._lost[index]))
