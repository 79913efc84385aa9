"""The leader's side of its followers: it admits them, and connects their nodes to the coordinator."""

import contextlib
import dataclasses
import itertools
import logging
import queue
import socket
import threading
import time

from ddp_launcher.backends.peers import key as keys
from ddp_launcher.backends.peers.find_leader import Announcement
from ddp_launcher.backends.peers.link import Link, LinkLost, WrongKey
from ddp_launcher.backends.peers.members import check_agreement, form_nodes
from ddp_launcher.backends.peers.rendezvous import Rendezvous
from ddp_launcher.coordinator.inputs import NodeAdded, NodeEvent, NodeLost
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol.node import FromNode
from ddp_launcher.protocol.peers import Finish, Hello, Leaving, Member, Ping, ServeNode, ToFollower, ToLeader
from ddp_launcher.sweep.loop import Loop
from ddp_launcher.system import network
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_GOODBYE_S = 10  # for followers to stop their ranks and leave
_POLL_S = 0.2


class _Follower:
    hello: Hello  # set before the follower counts as arrived

    def __init__(self, link: Link[ToFollower, ToLeader]) -> None:
        self.link = link
        self.reader = threading.current_thread()
        self.node: str | None = None  # the name of the node that it serves
        self.lost: str | None = None  # the reason
        self.answered = threading.Event()  # set by its answer to a Ping, or by its loss


class Followers:
    def __init__(self, rendezvous: Rendezvous, announcement: Announcement, key: keys.Key, me: Member) -> None:
        self._plan, self._rendezvous, self._announcement, self._key = rendezvous.plan, rendezvous, announcement, key
        self._me = dataclasses.replace(me, address=announcement.hosts[0])
        self._connected: list[_Follower] = []  # all that have proved the key
        self._arrivals: Inbox[_Follower | None] = Inbox()  # they have said Hello, and wait to be admitted
        self._admitted: list[_Follower] = []
        self._wrong_keys = 0
        self._node_names: set[str] = set()  # also of lost nodes, since a name is never used twice
        self._loop: Loop | None = None
        self._lock = threading.Lock()
        self._is_accepting = True
        self._is_finished = False

    @property
    def members(self) -> list[Member]:
        return [self._me, *(follower.hello.member for follower in self._admitted)]

    def gather(self) -> None:
        """Wait for the launchers that the sweep starts with. Raises LauncherError if they are too few or disagree."""
        try:
            listener = network.bind(0, loopback=self._announcement.is_loopback)
            listener.listen(socket.SOMAXCONN)
            start_thread(self._accept, listener)
            self._announcement.post(listener.getsockname()[1])
            self._admit_until_complete()
            self._is_accepting = self._plan.takes_late_nodes
            check_agreement(self.members)
            self._check_count()
        except BaseException as error:
            self.finish(Finish(1, str(error) or "The leader was interrupted."))
            raise
        self._rendezvous.gathered()

    def _admit_until_complete(self) -> None:
        plan = self._plan
        last_call = deadline = time.monotonic() + plan.join_timeout_s
        while (now := time.monotonic()) < deadline:
            count = len(self.members)
            last_call = deadline if count < plan.fewest else min(last_call, now + plan.last_call_s)
            if count >= plan.most or now >= last_call:
                # Forget followers that have died since they came, so that their restarts can take their places.
                self._admitted = self._living(self._admitted)
                if len(self.members) == count:
                    return
            with contextlib.suppress(queue.Empty):
                if follower := self._arrivals.get(timeout=_POLL_S):
                    self._admitted.append(follower)
                    if not network.is_loopback(follower.hello.member.address):  # so other machines can reach us there
                        self._me = dataclasses.replace(self._me, address=follower.hello.leader_address)

    def _check_count(self) -> None:
        plan, members = self._plan, self.members
        came = ", ".join(map(str, members))
        if len(members) < plan.fewest:
            ranks = {member.rank for member in members}
            missing = [] if None in ranks else [str(rank) for rank in range(plan.most) if rank not in ranks]
            raise LauncherError(
                f"Only {len(members)} of {plan.fewest} launchers came to {self._rendezvous} "
                f"within {plan.join_timeout_s:g} s: {came}."
                + (f" Missing ranks: {', '.join(missing)}." if missing else "")
                + (" That address takes launchers of this machine only." if plan.one_machine and not plan.task else "")
                + (f" {self._wrong_keys} more had another key." if self._wrong_keys else "")
            )
        if len(members) < plan.most:
            log.warning(
                f"Starting with the {len(members)} of up to {plan.most} nodes that came: {came}. Others may join"
            )

    def _living(self, followers: list[_Follower]) -> list[_Follower]:
        """Waits until each has answered a Ping, or is lost."""
        for follower in followers:
            follower.answered.clear()
            follower.link.send(Ping())
        for follower in followers:
            if not follower.lost:
                follower.answered.wait()
        return [follower for follower in followers if not follower.lost]

    def connect(self, loop: Loop, served: dict[int, ServeNode]) -> None:
        """Give the coordinator a node for each follower that serves one. `served` is by index in `members`."""
        self._loop = loop
        self._node_names.add(served[0].info.name)
        for index, follower in enumerate(self._admitted, start=1):
            if index in served:
                self._add_node(loop, follower, served[index])
        start_thread(self._admit_late_nodes, loop)

    def _add_node(self, loop: Loop, follower: _Follower, served: ServeNode) -> None:
        with self._lock:
            follower.node = name = served.info.name
            follower.link.send(served)
            self._node_names.add(name)
            loop.post(NodeAdded(served.info, follower.link.send))
            if follower.lost:
                loop.post(NodeLost(name, follower.lost))

    def _admit_late_nodes(self, loop: Loop) -> None:
        for follower in iter(self._arrivals.get, None):
            try:
                served = self._describe_late_node(follower.hello.member)
            except LauncherError as error:
                log.warning(f"Turned away {follower.hello.member}. {error}")
                follower.link.send(Finish(1, f"The running sweep cannot take this node. {error}"))
            else:
                log.info(f"Node {served.info.name} has joined the sweep")
                self._admitted.append(follower)
                self._add_node(loop, follower, served)

    def _describe_late_node(self, member: Member) -> ServeNode:
        serving = [follower for follower in self._admitted if follower.node and not follower.lost]
        is_rank_taken = member.rank is not None and any(each.hello.member.rank == member.rank for each in serving)
        if is_rank_taken or 1 + len(serving) >= self._plan.most:
            serving = self._living(serving)  # the new one may be the restart of a node whose crash we have not noticed
        if 1 + len(serving) >= self._plan.most:
            raise LauncherError(f"The sweep has {self._plan.most} nodes already, the most that nnodes allows.")
        check_agreement([self._me, *(follower.hello.member for follower in serving), member])
        served = form_nodes([self._me, member])[1]
        names = itertools.chain([member.host], (f"{member.host}#{number}" for number in itertools.count(1)))
        name = next(name for name in names if name not in self._node_names)
        return dataclasses.replace(served, info=dataclasses.replace(served.info, name=name))

    def finish(self, finish: Finish) -> None:
        with self._lock:
            self._is_accepting, self._is_finished = False, True
        self._arrivals.put(None)
        for follower in self._connected:
            follower.link.send(finish)
        deadline = time.monotonic() + _GOODBYE_S
        for follower in self._connected:
            follower.reader.join(max(0, deadline - time.monotonic()))
            follower.link.close()
        self._rendezvous.close()

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            listener.settimeout(_POLL_S)
            while self._is_accepting:
                with contextlib.suppress(OSError):
                    start_thread(self._serve_connection, listener.accept()[0])

    def _serve_connection(self, connection: socket.socket) -> None:
        """Each connection has its own thread, so a client that stays silent holds up nobody."""
        try:
            follower = _Follower(Link(connection, self._key, self._announcement.session, self._plan, leads=True))
        except LinkLost as error:
            if isinstance(error, WrongKey):
                self._wrong_keys += 1
                log.warning(f"Turned away a launcher with another key. {keys.ADVICE}")
            return
        with contextlib.closing(follower.link):
            with self._lock:
                if self._is_finished:
                    return
                self._connected.append(follower)
            try:
                reason = self._read_until_leaving(follower)
            except LinkLost as error:
                reason = str(error)
                follower.link.send(Finish(1, "The leader has given this node up as lost."))  # it may be only stalled
            with self._lock:
                follower.lost = reason
                if self._loop and follower.node:
                    self._loop.post(NodeLost(follower.node, reason))
            follower.answered.set()

    def _read_until_leaving(self, follower: _Follower) -> str:
        while True:
            match message := follower.link.receive():
                case Hello():
                    follower.hello = message
                    self._arrivals.put(follower)
                case Ping():
                    follower.answered.set()
                case FromNode():
                    assert self._loop and follower.node, "a follower has no node before ServeNode"
                    self._loop.post(NodeEvent(follower.node, message))
                case Leaving():
                    return message.reason
                case _:
                    assert_never(message)
