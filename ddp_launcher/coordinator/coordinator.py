"""Every decision of a sweep: which job starts where and when, and what follows a failure.

It has no thread, process or clock of its own. Each method takes one piece of news, and answers by sending commands to
nodes and publishing events. `loop.py` drives it in a real sweep, and a simulation drives it in the tests.
"""

import itertools
import sched
import signal
from collections import deque
from collections.abc import Callable

from ddp_launcher.coordinator import events
from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.attempt import Attempt
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job, JobState
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.network import LOOPBACK
from ddp_launcher.system.process import signal_for_ranks

_MOST_NODES_LOST = 10  # under one job, which may be what brings them down
_NO_GROUP = (
    "Job {num} had several ranks, but none formed a process group, so each probably trained a model of its own. "
    "The usual causes: no call to init_process_group(); Lightning without strategy='ddp' and devices equal to "
    "nproc_per_node; Accelerator() on the CPU without cpu=True; transformers' Trainer without use_cpu=True."
)


class Coordinator:
    def __init__(
        self, settings: SweepSettings, placer: Placer[JobState], publish: Callable[[events.SweepEvent], None]
    ) -> None:
        """Neither `publish` nor a node's `send` may block, or call back into the coordinator."""
        self.settings = settings
        self._publish = publish
        self._now = 0.0
        self.timers = sched.scheduler(lambda: self._now, lambda _: None)
        self._placer = placer
        self._nodes: dict[str, m.NodeInfo] = {}  # all that have ever come
        self._senders: dict[str, Callable[[m.ToNode], None]] = {}  # those that can still be reached
        self._losses: list[str] = []
        self._jobs: dict[int, JobState] = {}  # those that have not ended
        self._attempts: dict[int, Attempt] = {}
        self._attempt_ids = itertools.count()
        self._prepared: deque[Attempt] = deque()
        self.asked_for: Demand | None = None
        self._cancelled_ahead: set[int] = set()
        self._batch_size = 1  # the largest so far, so that a short last batch keeps its thread count
        self._halted = self._interrupted = self._staggering = False
        self._warned_of: set[str] = set()

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    @property
    def is_cluster(self) -> bool:
        return self._placer.is_cluster

    def advance(self, now: float) -> float | None:
        """Run the timers that are due. Returns the seconds until the next one."""
        self._now = now
        return self.timers.run(blocking=False)

    # From the sweep.

    def expect(self, first: Job, batch_size: int) -> None:
        """A batch is being composed. Meanwhile, the fork servers can import its libraries."""
        self._batch_size = max(self._batch_size, batch_size)
        for name, node in self._placer.nodes.items():
            threads = self._placer.threads(first.demand, node, self._batch_size)
            self.send(name, None, m.Warm(first.spec.env_set, threads))

    def submit(self, job: Job, *, was_interrupted: bool = False) -> None:
        state = self._jobs[job.num] = JobState(job, job.spec.max_restarts, may_still_run=was_interrupted)
        self._publish(events.JobQueued(job))
        if job.num in self._cancelled_ahead:
            state.stopped_as = "cancelled"
        if self._halted or state.stopped_as:
            self._end(state)
        elif not self._placer.can_ever_run(job.demand):
            self._end_stranded(state)
        else:
            self._placer.add(state, job.demand)
            self.place_jobs()

    def ask_for_slot(self, demand: Demand) -> None:
        """Publish `SlotFree` once, as soon as such a job could start, or nothing is left to wait for."""
        self.asked_for = demand
        self._offer_slot()

    def answer(self, attempt_id: int, question: int, *, prune: bool) -> None:
        if (attempt := self._attempts.get(attempt_id)) and not (prune and attempt.prune(question)):
            attempt.send_all(m.ContinueTrial(question))

    def cancel_by_request(self, nums: list[int] | None) -> None:
        """None is the whole sweep."""
        self._cancelled_ahead.update(nums or ())
        for num in list(self._jobs) if nums is None else nums:
            if state := self._jobs.get(num):
                state.stopped_as = state.stopped_as or "cancelled"
        if nums is None:
            self.interrupt(signal.SIGTERM)
        for num in nums or ():
            self.cancel(num, m.Stop(StopReason.CANCEL, self.settings.grace_s))

    def cancel(self, num: int, stop: m.Stop) -> None:
        """End a job with no retry. One that has ended already stays as it is."""
        if (state := self._jobs.get(num)) is None:
            return
        state.cancelled = True
        if state.attempt_id is None:
            self._placer.remove(state)
            self._end(state)
            self.place_jobs()
        else:
            self._attempts[state.attempt_id].cancel(stop)

    def halt(self) -> None:
        """Start no further job, and let the running ones finish."""
        self._halted = True
        for state in self._placer.clear():
            self._end(state)
        for attempt in self._attempts.values():
            if not attempt.has_started:
                self.cancel(attempt.job.num, m.Stop(StopReason.INTERRUPT, 0))

    def interrupt(self, signum: int) -> None:
        """Cancel every job, now and from now on."""
        if not (self._interrupted or self.is_idle):
            grace = f"running jobs have {self.settings.grace_s:g} s to save and exit"
            self._publish(events.Notice(f"{signal.Signals(signum).name}: {grace}. Ctrl-C ends them now."))
        # Schedulers may deliver one SIGTERM twice, so only a second Ctrl-C skips the grace period.
        grace_s = 0 if self._interrupted and signum == signal.SIGINT else self.settings.grace_s
        self._cancel_all(m.Stop(StopReason.INTERRUPT, grace_s, signal_for_ranks(signum)))

    def run_out_of_time(self, grace_s: float) -> None:
        """The engine is about to end the sweep."""
        self._publish(events.Notice(f"The time is nearly up: running jobs have {grace_s:g} s to save and exit."))
        self._cancel_all(m.Stop(StopReason.ALLOCATION_END, grace_s))

    def _cancel_all(self, stop: m.Stop) -> None:
        self._interrupted = True
        self.halt()
        for num in list(self._jobs):
            self.cancel(num, stop)

    def forward_signal(self, signum: int) -> None:
        for name in self._senders:
            self.send(name, None, m.Signal(signum))

    def reject_value(self, job: Job, failure: Failure) -> None:
        self._publish(events.FailureFound(job, failures.report(job.title, failure, None)))
        self._publish(events.ValueRejected(job, failure))
        if self.settings.on_failure == "stop":
            self.halt()

    # From a backend.

    def add_node(self, node: m.NodeInfo, send: Callable[[m.ToNode], None]) -> None:
        self._nodes[node.name], self._senders[node.name] = node, send
        self._placer.add_node(node)
        self.place_jobs()

    def lose_node(self, name: str, reason: str) -> None:
        self._senders.pop(name, None)
        self._retire_node(name, reason)
        for attempt in list(self._attempts.values()):
            attempt.lose_node(name, reason)

    def drop_node(self, name: str) -> None:
        """One that has no job, and is not needed any more."""
        self._senders.pop(name, None)
        self._placer.remove_node(name)

    def on_event(self, node: str, envelope: m.FromNode) -> None:
        event = envelope.event
        if envelope.attempt_id not in self._attempts:  # late news from a node that was given up
            return
        if isinstance(event, m.Printed):
            self._publish(event)
            return
        if isinstance(event, m.Metrics):
            self._publish(events.MetricsLogged(self._attempts[envelope.attempt_id].job, envelope.attempt_id, event))
            return
        if isinstance(event, m.RankWarning):
            self.warn_once(event.text, event.text)
            return
        if isinstance(event, m.Ended) and event.node_lost:  # it is leaving, though its other jobs may still be saving
            self._retire_node(node, event.problem or "")
        self._attempts[envelope.attempt_id].on_event(node, event)

    def _retire_node(self, name: str, reason: str) -> None:
        if name not in self._placer.nodes:
            return
        self._losses.append(f"node {name} {reason}")
        if not self._interrupted:
            self._publish(events.Notice(f"Going on without {name}, which {reason}"))
        if wait_s := self._placer.waits_for_nodes_s:
            self._placer.is_waiting_for_nodes = True
            self.timers.enter(wait_s, 0, self._stop_waiting_for_nodes, (len(self._losses),))
        for state in self._placer.remove_node(name):
            self._end_stranded(state)
        if wait_s and not all(self._placer.has_nodes_for(state.job.demand) for state in self._jobs.values()):
            self._publish(events.Notice(f"Jobs that need more nodes wait up to {wait_s:g} s for some to join."))
        self.place_jobs()

    def _stop_waiting_for_nodes(self, losses: int) -> None:
        if losses == len(self._losses):  # else a later loss has a timer of its own
            self._placer.is_waiting_for_nodes = False
            for state in self._placer.take_stranded():
                self._end_stranded(state)
            self.place_jobs()

    # From the job store.

    def on_recorded(self, attempt_id: int, stamp: m.Stamp) -> None:
        """Ranks start only now, so a folder that they write to always has a record, even after a kill."""
        if self._staggering:
            self.timers.enter(self.settings.stagger_s, 0, self._end_stagger)
        if attempt := self._attempts.get(attempt_id):
            attempt.start(stamp)

    # From an attempt.

    def send(self, node: str, attempt_id: int | None, command: m.Command) -> None:
        if send := self._senders.get(node):
            send(m.ToNode(attempt_id, command))

    def where(self, node: str) -> str:
        return f" on {node}" if self.is_cluster else ""

    def on_prepared(self, attempt: Attempt) -> None:
        self._prepared.append(attempt)
        self._start_prepared()

    def on_failure(self, attempt: Attempt, failure: Failure) -> None:
        job, state = attempt.job, attempt.state
        has_log = failure.rank is not None and attempt.has_started
        log_path = job.spec.console_log(failure.rank or 0, state.starts - 1) if has_log else None
        self._publish(events.FailureFound(job, failures.report(job.title, failure, log_path)))
        if self.settings.on_failure == "stop" and not self.will_retry(state, failure):
            self.halt()

    def will_retry(self, state: JobState, failure: Failure) -> bool:
        allowed = state.nodes_lost < _MOST_NODES_LOST if failure.node_lost else state.restarts_left > 0
        return allowed and not (self._halted or state.cancelled) and self._placer.can_ever_run(state.job.demand)

    def on_ended(self, attempt: Attempt) -> None:
        job, state, failure = attempt.job, attempt.state, attempt.failure
        del self._attempts[attempt.id]
        self._placer.release(state)
        state.attempt_id = None
        if attempt.has_started or failure:
            state.failure = failure
        if failure and self.will_retry(state, failure):
            if failure.node_lost:  # that is seldom the job's fault, so it costs no restart
                state.nodes_lost += 1
            else:
                state.restarts_left -= 1
            self._publish(events.JobRetrying(job, failure, state.starts))
            self._placer.add(state, job.demand, first=True)
        else:
            if attempt.ranks_ran_apart:
                self.warn_once("no group", _NO_GROUP.format(num=job.num))
            self._end(state, attempt.result)
        self.place_jobs()

    # Starting and ending jobs.

    def place_jobs(self) -> None:
        for state, lease in iter(self._placer.take, None):
            shares = self._placer.shares(state.job.demand, lease, self._batch_size)
            master_addr = self._nodes[lease[0].node].address if len(lease) > 1 else LOOPBACK
            state.attempt_id = next(self._attempt_ids)
            self._attempts[state.attempt_id] = Attempt(state.attempt_id, state, shares, master_addr, self)
        if node := self._placer.limited:
            allows = f"the limit on {node.limit}{self.where(node.name)} allows {max(1, node.most_ranks)} ranks at once"
            self.warn_once("limit", f"Jobs wait their turn: {allows}. Raise it to run more.")
        self._offer_slot()

    def _offer_slot(self) -> None:
        if self.asked_for and (self.is_idle or self._placer.has_room(self.asked_for)):
            self.asked_for = None
            self._publish(events.SlotFree())

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self._publish(events.Notice(text))

    def _start_prepared(self) -> None:
        while self._prepared and not self._staggering:
            attempt = self._prepared.popleft()
            if not attempt.is_stopping:
                self._staggering = self.settings.stagger_s > 0
                self._publish(attempt.announce())

    def _end_stagger(self) -> None:
        self._staggering = False
        self._start_prepared()

    def _end_stranded(self, state: JobState) -> None:
        state.failure = Failure(f"it does not fit on the nodes that are left: {'; '.join(self._losses)}")
        self._publish(events.FailureFound(state.job, failures.report(state.job.title, state.failure, None)))
        self._end(state)

    def _end(self, state: JobState, result: m.Returned | None = None) -> None:
        del self._jobs[state.job.num]
        stopped_as = None if result else state.stopped_as
        failure = None if stopped_as else state.failure
        self._publish(events.JobEnded(state.job, result, failure, state.starts, state.callbacks_ran, stopped_as))
        if self.is_idle:
            self._offer_slot()
