"""One attempt's part on a node: the worker that locks its devices, and the supervisor of its ranks."""

import math
import signal

from ddp_launcher.node.device_turns import Request
from ddp_launcher.node.supervisor.stopping import Stopping
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.watch import Look, Seen
from simulation.rank import Rank, Truth

RETRY_LOCK_S = (
    5  # a real worker tries ten times a second; this one tries when the locks change, and to renew its ticket
)


class Worker:
    def __init__(self, node, attempt_id, prepare):
        self.node, self.world, self.launcher, self.id = node, node.world, node.launcher, attempt_id
        self.share, self.devices = prepare.share, prepare.share.devices or ()
        self.job, self.script = self.launcher.jobs[prepare.job.num]
        self.truth = self.launcher.truths.setdefault(attempt_id, Truth(self.share.world_size))
        self.launcher.sweep.workers[self.job.fingerprint].append(self)
        self.ranks, self.stopping, self.is_over = {}, None, False
        self._request = None
        if not (node.turns and self.devices):
            self._prepare()
        elif not self.share.waits_for_turn:
            self._ask_for_devices()

    def _later(self, delay_s, action, *args):
        self.world.after(delay_s, lambda: self.is_over or action(*args))

    def command(self, command):
        match command:
            case m.Locked():
                self.world.seen.add("turn passed to the next node")
                self._ask_for_devices()
            case m.Start():
                self._start_ranks()
            case m.Stop() if not self.stopping:
                self.end()
            case Look(number):
                self._later(self.world.up_to(2), self._answer, number)
            case _ if not self.stopping:
                pass
            case m.Signal(signum):
                for rank in self.ranks.values():
                    rank.get_signal_from_outside(signum)
            case m.Stop():
                deliveries = self.stopping.on_stop(command, self.world.now)
                self._tell_ranks(command)
                self._send_signals(deliveries)
            case _:
                self._tell_ranks(command)

    # Before the ranks start.

    def _ask_for_devices(self):
        choices = self.devices if self.job.demand.devices else self.node.info.devices
        self._request = Request(
            self.job.spec.run_id, self.devices, {name: name for name in choices if name not in self.share.barred}
        )
        self.node.machine.waiting.append(self)
        self._keep_trying()

    def _keep_trying(self):
        self.try_to_lock()
        if not self._request.taken:
            self._later(RETRY_LOCK_S, self._keep_trying)

    def try_to_lock(self):
        if self.is_over or self._request.taken:
            return
        if self.node.turns.try_to_take(self._request, self.world.now):
            self.devices = self._request.taken
            self.node.machine.on_locks_changed(self)
            if self.share.group_world_size > 1:
                self.emit(m.Locked())
            self._prepare()
        elif self._request.obstacles:
            self.world.seen.add("waits for another sweep")

    def _prepare(self):
        if self.world.chance(0.02):
            self._later(0.1, self._break, "its port cannot be used")
        else:
            self._later(self.world.up_to(0.5), self.emit, m.Prepared(20000, devices=self.devices))

    def _break(self, problem):
        self.truth.facts.add("worker failed")
        self.world.seen.add(problem)
        self.end(problem)

    # The supervisor.

    def _start_ranks(self):
        self.launcher.checks.on_ranks_start(self)
        has_handler = bool(self.script.on_signal)
        self.stopping = Stopping(self.share.ranks, lambda rank, signum: has_handler)
        self.ranks = {number: Rank(self, number) for number in self.share.ranks}
        if self.world.chance(0.01):
            self._later(self.world.up_to(2), self._break, "its supervisor was killed")

    def _answer(self, number):
        views = tuple(rank.view() for rank in self.ranks.values() if rank.exit_code is None)
        progress_at = max((rank.progress_at for rank in self.ranks.values()), default=self.world.now)
        self.emit(Seen(number, views, self.world.now - progress_at))

    def _tell_ranks(self, message):
        for number in self.stopping.running:
            self.ranks[number].hear(message)

    def _send_signals(self, deliveries=()):
        for number, signum in [*deliveries, *self.stopping.due_signals(self.world.now)]:
            self.ranks[number].get_signal(signum)
        if self.stopping.next_deadline < math.inf:
            self._later(self.stopping.next_deadline - self.world.now + 1e-6, self._send_signals)

    def get_signal_with_all_ranks(self, signum):
        """As from a scheduler that signals every process of a step, in no particular order."""
        self._later(self.world.up_to(0.01), lambda: self._emit_all(self.stopping.on_own_signal(signum)))
        for rank in self.ranks.values():
            self._later(self.world.up_to(0.01), rank.get_signal, signum)

    def on_handled_signal(self, number, signum):
        self._emit_all(self.stopping.on_signal(number, signum))

    def on_pruned(self, number):
        self.stopping.on_pruned(number)
        self.emit(m.Pruned(number))

    def report(self, number, report):
        self._emit_all(self.stopping.on_report(number, report))

    def on_exit(self, number, code):
        if not self.is_over:
            self.stopping.on_reaped(number)
            self._emit_all(self.stopping.on_exit(number, code, ""))
            if not self.stopping.running:
                self._later(0.05, self.end)

    def end(self, problem=None):
        if self.is_over:
            return
        self.is_over = True
        for rank in self.ranks.values():
            rank.exit(-signal.SIGKILL)
        if self._request:
            self.node.turns.release(self._request)
            self.node.machine.on_locks_changed(self)
        self.emit(m.Ended("got SIGTERM", node_lost=True) if self.node.is_leaving else m.Ended(problem))
        self.node.on_ended(self)

    def _emit_all(self, events):
        for event in events:
            self.emit(event)

    def emit(self, event):
        # A link loses nothing unless it is cut. The coordinator is meant to cope with one missing report all the same.
        may_be_lost = self.stopping and not self.script.forms_group and "lost report" not in self.truth.facts
        is_report = isinstance(event, m.Returned | m.Exited) or event == m.Ended()
        if may_be_lost and is_report and self.world.chance(0.005):
            self.truth.facts.add("lost report")
            self.world.seen.add(f"lost {type(event).__name__}")
        else:
            self.node.emit(self.id, event)
