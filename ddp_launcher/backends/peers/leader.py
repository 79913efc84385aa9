"""The leader's view of its followers."""

import dataclasses
import functools
import threading
import time

from ddp_launcher import protocol as m
from ddp_launcher.backends.peers.link import Link
from ddp_launcher.backends.peers.members import Member
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.backends.peers.rendezvous import Rendezvous
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.loop import Loop
from ddp_launcher.system.network import is_loopback
from ddp_launcher.system.threads import Background, start_thread

_GOODBYE_S = 10


@dataclasses.dataclass
class _Follower:
    link: Link
    node: str | None = None  # the name of the node that it serves
    gone: str | None = None
    answered: threading.Event = dataclasses.field(default_factory=threading.Event)  # or was found gone


class Followers:
    def __init__(self, plan: Plan, me: Member, rendezvous: Rendezvous, store: object) -> None:
        self.members = [me]
        self._plan, self._rendezvous = plan, rendezvous
        self._store = store  # its server lasts as long as this reference
        self._followers: list[_Follower] = []
        self._readers: list[threading.Thread] = []
        self._loop: Loop | None = None
        self._sender: Background | None = None
        self._lock = threading.Lock()
        self._finished = threading.Event()
        self._pulse = start_thread(self._keep_in_touch)

    def admit(self, member: Member, link: Link, via: str) -> None:
        if not is_loopback(member.address):  # so `via` is known to work from another machine
            self.members[0] = dataclasses.replace(self.members[0], address=via)
        self.members.append(member)
        self._followers.append(follower := _Follower(link))
        self._readers.append(start_thread(self._read, follower))

    def call_roll(self) -> None:
        """Forget those that have died since they came, so that their successors can take their place."""
        for follower in self._followers:
            follower.answered.clear()
            follower.link.send(m.RollCall())
        for follower in self._followers:
            if not follower.gone:
                follower.answered.wait()
        for index in reversed(range(len(self._followers))):
            if self._followers[index].gone:
                del self.members[index + 1], self._followers[index], self._readers[index]

    def connect(self, loop: Loop, served: dict[int, m.Serve]) -> None:
        """Hand the coordinator a node for each follower that serves one. `served` is by index in `members`."""
        self._loop = loop
        self._sender = Background(loop.crash)
        for index, orders in served.items():
            if index == 0:
                continue
            follower, name = self._followers[index - 1], orders.info.name
            follower.link.send(orders)
            with self._lock:
                follower.node = name
                loop.post(Coordinator.add_node, orders.info, functools.partial(self._send, follower))
                if follower.gone:
                    loop.post(Coordinator.lose_node, name, follower.gone)

    def _send(self, follower: _Follower, envelope: m.Envelope) -> None:
        assert self._sender
        self._sender.call(follower.link.send, envelope)

    def finish(self, finish: m.Finish) -> None:
        self._finished.set()
        self._pulse.join()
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
            if isinstance(message, m.Leaving):
                self._lose(follower, message.reason)
            elif isinstance(message, m.RollCall):
                follower.answered.set()
            elif self._loop and follower.node:
                self._loop.post(Coordinator.on_event, follower.node, message)

    def _keep_in_touch(self) -> None:
        while not self._finished.wait(self._plan.heartbeat_s):
            for follower in [follower for follower in self._followers if not follower.gone]:
                if follower.link.count_silence(self._plan.heartbeat_s) <= self._plan.silence_s:
                    follower.link.send(None)
                else:
                    # In case it was only stalled, and comes back.
                    follower.link.send(m.Finish(1, "The leader has given this node up as lost."))
                    self._lose(follower, f"has not been heard for {self._plan.silence_s:g} s")

    def _lose(self, follower: _Follower, reason: str) -> None:
        with self._lock:
            node = None if follower.gone else follower.node
            follower.gone = reason
        follower.answered.set()
        follower.link.close()
        if self._loop and node:
            self._loop.post(Coordinator.lose_node, node, reason)
