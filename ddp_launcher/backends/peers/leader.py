"""The leader's view of its followers."""

import dataclasses
import functools
import itertools
import logging
import threading
import time

from ddp_launcher.backends.peers.door import Arrival, Door
from ddp_launcher.backends.peers.link import Link
from ddp_launcher.backends.peers.members import Member, check_agreement, form_nodes
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous import Rendezvous
from ddp_launcher.coordinator.inputs import NodeAdded, NodeEvent, NodeLost
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.peers import Finish, Leaving, RollCall, Serve
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system.network import is_loopback
from ddp_launcher.system.threads import Background, start_thread

log = logging.getLogger(__name__)

_GOODBYE_S = 10
_LOOK_EVERY_S = 0.2


@dataclasses.dataclass
class _Follower:
    member: Member
    link: Link
    node: str | None = None  # the name of the node that it serves
    gone: str | None = None
    answered: threading.Event = dataclasses.field(default_factory=threading.Event)  # or was found gone


class Followers:
    def __init__(self, plan: Plan, me: Member, rendezvous: Rendezvous, door: Door) -> None:
        self.members = [me]
        self._plan, self._rendezvous, self._door = plan, rendezvous, door
        self._followers: list[_Follower] = []
        self._readers: list[threading.Thread] = []
        self._names: set[str] = set()  # of all nodes so far
        self._loop: Loop | None = None
        self._sender: Background | None = None
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._helpers = [start_thread(self._keep_in_touch)]

    def admit(self, arrival: Arrival) -> None:
        """Before the sweep starts."""
        if not is_loopback(arrival.member.address):  # so `via` is known to work from another machine
            self.members[0] = dataclasses.replace(self.members[0], address=arrival.via)
        self.members.append(arrival.member)
        self._listen_to(arrival)

    def _listen_to(self, arrival: Arrival) -> _Follower:
        self._followers.append(follower := _Follower(arrival.member, arrival.link))
        self._readers.append(start_thread(self._read, follower))
        return follower

    def call_roll(self) -> None:
        """Forget those that have died since they came, so that their successors can take their place."""
        self._living(self._followers)
        for index in reversed(range(len(self._followers))):
            if self._followers[index].gone:
                del self.members[index + 1], self._followers[index], self._readers[index]

    def _living(self, followers: list[_Follower]) -> list[_Follower]:
        """Waits until each has answered, or has been given up."""
        for follower in followers:
            follower.answered.clear()
            follower.link.send(RollCall())
        for follower in followers:
            if not (follower.gone or self._finished.is_set()):
                follower.answered.wait()
        return [follower for follower in followers if not follower.gone]

    def connect(self, loop: Loop, served: dict[int, Serve]) -> None:
        """Hand the coordinator a node for each follower that serves one. `served` is by index in `members`."""
        self._loop = loop
        self._sender = Background(loop.crash)
        self._names.add(served[0].info.name)
        for index, orders in served.items():
            if index:
                self._serve(loop, self._followers[index - 1], orders)
        if self._plan.takes_late_nodes:
            self._helpers.append(start_thread(self._take_late_nodes, loop))

    def _serve(self, loop: Loop, follower: _Follower, orders: Serve) -> None:
        follower.link.send(orders)
        with self._lock:
            follower.node = name = orders.info.name
            self._names.add(name)
            loop.post(NodeAdded(orders.info, functools.partial(self._send, follower)))
            if follower.gone:
                loop.post(NodeLost(name, follower.gone))

    def _take_late_nodes(self, loop: Loop) -> None:
        while not self._finished.wait(_LOOK_EVERY_S):
            # All are heard from now on, since the first may have to wait for its forerunner to be given up.
            for follower in [self._listen_to(arrival) for arrival in iter(self._door.next_arrival, None)]:
                try:
                    orders = self._orders_for_late(follower.member)
                except LauncherError as error:
                    log.warning(f"Turned away {follower.member}. {error}")
                    follower.link.send(Finish(1, f"The running sweep cannot take this node. {error}"))
                else:
                    log.info(f"Node {orders.info.name} has joined the sweep")
                    self._serve(loop, follower, orders)

    def _orders_for_late(self, member: Member) -> Serve:
        serving = [follower for follower in self._followers if follower.node and not follower.gone]
        has_twin = member.rank is not None and any(follower.member.rank == member.rank for follower in serving)
        if has_twin or 1 + len(serving) >= self._plan.most:  # it may be one of them, started again after a crash
            serving = self._living(serving)
        if 1 + len(serving) >= self._plan.most:
            raise LauncherError(f"The sweep has {self._plan.most} nodes already, the most that nnodes allows.")
        check_agreement([self.members[0], *(follower.member for follower in serving), member])
        orders = form_nodes([self.members[0], member])[1]
        names = itertools.chain([member.host], (f"{member.host}#{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._names)
        return dataclasses.replace(orders, info=dataclasses.replace(orders.info, name=name))

    def _send(self, follower: _Follower, envelope: m.ToNode) -> None:
        assert self._sender
        self._sender.call(follower.link.send, envelope)

    def finish(self, finish: Finish) -> None:
        self._finished.set()
        for follower in self._followers:
            follower.answered.set()  # no roll call may hold up the end
        for helper in self._helpers:
            helper.join()
        if self._sender:
            self._sender.close()
        for follower in self._followers:
            follower.link.send(finish)
        # The store ends with us, so wait until they have read it.
        deadline = time.monotonic() + _GOODBYE_S
        for follower, reader in zip(self._followers, self._readers, strict=True):
            reader.join(max(0, deadline - time.monotonic()))
            follower.link.close()
            reader.join()
        self._rendezvous.close()

    def _read(self, follower: _Follower) -> None:
        for message in follower.link:
            if isinstance(message, Leaving):
                self._lose(follower, message.reason)
            elif isinstance(message, RollCall):
                follower.answered.set()
            elif self._loop and follower.node:
                self._loop.post(NodeEvent(follower.node, message))

    def _keep_in_touch(self) -> None:
        while not self._finished.wait(self._plan.heartbeat_s):
            for follower in [follower for follower in self._followers if not follower.gone]:
                if follower.link.count_silence(self._plan.heartbeat_s) <= self._plan.silence_s:
                    follower.link.send(None)
                else:
                    # In case it was only stalled, and comes back.
                    follower.link.send(Finish(1, "The leader has given this node up as lost."))
                    self._lose(follower, f"has not been heard for {self._plan.silence_s:g} s")

    def _lose(self, follower: _Follower, reason: str) -> None:
        with self._lock:
            node = None if follower.gone else follower.node
            follower.gone = reason
        follower.answered.set()
        follower.link.close()
        if self._loop and node:
            self._loop.post(NodeLost(node, reason))
