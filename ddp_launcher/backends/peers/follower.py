"""A launcher that does not lead: it runs what it is given, and exits with the sweep."""

import logging
import signal
import traceback
from typing import NoReturn

from ddp_launcher.backends.peers.link import Link, LinkLost
from ddp_launcher.backends.peers.members import take_cpus
from ddp_launcher.backends.peers.plan import Plan
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.node import MakeNode, Node
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.peers import Finish, Leaving, Ping, ServeNode, ToFollower, ToLeader
from ddp_launcher.report.console import Console
from ddp_launcher.system import process
from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.signals import handling_signals
from ddp_launcher.system.threads import start_thread

log = logging.getLogger(__name__)

_GOODBYE_S = 4  # for the leader to read our last messages and close the link


class Follower:
    def __init__(
        self, plan: Plan, link: Link[ToLeader, ToFollower], make_node: MakeNode, console: Console, grace_s: float
    ) -> None:
        self._plan, self._link, self._make_node, self._grace_s = plan, link, make_node, grace_s
        self._node: Node | None = None
        self._console = console
        self._inbox: Inbox[ToFollower] = Inbox()  # from the leader, and our own reasons to finish
        self._stop_signal: int | None = None

    def run(self) -> NoReturn:
        reader = start_thread(self._read)
        with handling_signals(self._on_signal, self._grace_s):
            finish = self._serve()
            if finish.reason and (self._node or not self._plan.task):
                log.error(finish.reason)
            if self._node:
                signum = process.signal_for_ranks(self._stop_signal or signal.SIGTERM)
                self._node.close(m.Stop(StopReason.INTERRUPT, self._grace_s, signum))
            self._link.send(Leaving(finish.reason or "has finished"))
            reader.join(_GOODBYE_S)
            self._link.close()
        raise SystemExit(finish.exit_code)

    def _serve(self) -> Finish:
        while True:
            match message := self._inbox.get():
                case Finish():
                    return message
                case Ping():
                    self._link.send(message)
                case ServeNode():
                    take_cpus(message)
                    self._node = self._make_node(message.info, self._emit, self._on_error)
                case m.ToNode():
                    assert self._node, "the leader sends ServeNode first"
                    self._node.send(message)
                case _:
                    assert_never(message)

    def _emit(self, envelope: m.FromNode) -> None:
        if isinstance(envelope.event, m.Printed):
            # Whatever started the launchers collects their output, so the leader would only print it twice.
            self._console.show_rank(envelope.event)
            return
        if self._stop_signal and isinstance(envelope.event, m.Ended):
            # The job is not at fault, and may run again elsewhere.
            reason = f"got {signal.Signals(self._stop_signal).name}"
            envelope = m.FromNode(envelope.attempt_id, m.Ended(reason, node_lost=True))
        self._link.send(envelope)

    def _on_error(self, error: BaseException) -> None:
        self._inbox.put(Finish(1, f"failed in its own code:\n{''.join(traceback.format_exception(error))}"))

    def _on_signal(self, signum: int) -> None:
        if signum in process.USER_SIGNALS:
            if self._node:
                self._node.forward_own_signal(signum)
        elif self._stop_signal is None:
            self._stop_signal = signum
            self._inbox.put(Finish(128 + signum, f"got {signal.Signals(signum).name}"))
        elif self._node and signum == signal.SIGINT:
            self._node.send(m.ToNode(None, m.Stop(StopReason.INTERRUPT, 0, signum)))

    def _read(self) -> None:
        try:
            while True:
                self._inbox.put(self._link.receive())
        except LinkLost as lost:
            self._inbox.put(Finish(1, f"The leader {lost}."))
