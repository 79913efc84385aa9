"""One attempt of one job, across its nodes. It takes events, and returns effects for the coordinator to carry out.

An attempt goes through these steps:

1. Its nodes get `Prepare`, and answer `Prepared` once they hold the devices and the port.
2. The coordinator admits it, and the job store records the start. Then the nodes get `Start`.
3. Ranks report how their task ended. A failure, a hang, the pruner or a signal stops it early, through `_stop`.
4. When every node has sent `Ended`, the attempt ends with its `status`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.effects import (
    AnswerRank0,
    Effect,
    EndAttempt,
    GiveUpNode,
    ReadyToStart,
    ReportFailure,
    Send,
    SetTimer,
    Timer,
)
from ddp_launcher.coordinator.events import JobStarting
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.inputs import PrunerAnswer, StartRecorded, TakeStacks
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.coordinator.placement import Place, Places, Room, places_of
from ddp_launcher.coordinator.ranks import Ranks
from ddp_launcher.coordinator.watch import Watch
from ddp_launcher.lifecycle import JobStatus, Step, StopReason, next_status
from ddp_launcher.protocol import assert_never
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.watch import Seen

# A rank's error about a lost peer can arrive before the report of what happened to that peer.
_CAUSE_WAIT_S = 1
# An earlier attempt may still run on a lost node. Its supervisor needs this long to read the job's new record and stop.
_FENCE_WAIT_S = 3
# How long rank 0's `EndAnswer` waits for the other ranks to exit, once they have returned from the task.
# They may still fail as they exit, but they may also be waiting for rank 0.
_PEER_EXIT_WAIT_S = 1
# A node counts as lost if it has not sent `Ended` so long after the grace period, or after its ranks have exited.
_END_WAIT_S = 120

Effects = Iterator[Effect]


@dataclass(frozen=True)
class Layout:
    """Where an attempt runs."""

    shares: dict[str, m.NodeShare]  # by node, beginning with rank 0's
    master_addr: str
    is_on_cluster: bool

    @property
    def first_node(self) -> str:
        return next(iter(self.shares))

    def where(self, node: str) -> str:
        return f" on {node}" if self.is_on_cluster else ""


@dataclass(frozen=True)
class NodeReport:
    """An event from one of the attempt's nodes."""

    node: str
    event: m.AttemptEvent


AttemptInput = NodeReport | StartRecorded | PrunerAnswer | TakeStacks | m.Stop | Failure | Timer


class Attempt:
    def __init__(self, attempt_id: int, state: JobState, layout: Layout, grace_s: float) -> None:
        self.id, self.state = attempt_id, state
        self.status = JobStatus.WAITING  # once the attempt is stopped: the status that it is going to end with
        self.failure: Failure | None = None
        self.has_started = False
        self.ranks = Ranks(layout.shares[layout.first_node].world_size)
        self.active_nodes = list(layout.shares)  # those that have not sent `Ended`
        self.other_programs: dict[tuple[Place, int], m.OtherProgram] = {}  # by card and process id
        self._layout, self._grace_s = layout, grace_s
        self._prepared: dict[str, m.Prepared] = {}
        self._start: m.Start | None = None
        self._watch = Watch(state.job)
        # The first failure with `is_symptom`, and the first rank to return before it. Used only if no cause is found.
        self._symptom: tuple[Failure, int | None] | None = None
        # Set if a rank got a signal. Reported only at the end, since that signal may be ending its node or the sweep.
        self._interruption: Failure | None = None
        self._task_ended: m.TaskEnded | None = None  # set while rank 0 waits for its `EndAnswer`
        self._has_waited_for_peers = False  # they returned `_PEER_EXIT_WAIT_S` ago, and count as finished
        self._has_fault = False  # a rank or node has failed, even if `failure` is unset because a stop came first
        self._unreported: Failure | None = None  # a failure whose report waits for the other ranks' stacks

    @property
    def places(self) -> Places:
        """The devices that its nodes have taken or, until then, the planned ones."""
        devices = {node: self._prepared.get(node, share).devices for node, share in self._layout.shares.items()}
        return frozenset(place for node in devices for place in places_of(node, devices[node]))

    @property
    def devices(self) -> list[str]:
        """As users see them, in the order of the ranks."""
        taken = [(node, self._prepared[node].devices) for node in self._layout.shares if node in self._prepared]
        return [Place(node, device).name(self._layout.is_on_cluster) for node, devices in taken for device in devices]

    def admit(self, room: Room) -> JobStarting:
        """From here on, the attempt counts as started."""
        self.status, self.has_started = next_status(self.status, Step.START), True
        self.state.starts += 1
        hosts, is_on_cluster = list(self._layout.shares), self._layout.is_on_cluster
        job, size, first = self.state.job, self.ranks.world_size, self._prepared[hosts[0]]
        return JobStarting(
            job, self.id, size, first.port, hosts, self.devices, first.threads, first.versions, is_on_cluster, room
        )

    def handle(self, event: AttemptInput) -> list[Effect]:
        match event:
            case NodeReport(node, reported):
                effects = list(self._on_report(node, reported)) if node in self.active_nodes else []
            case StartRecorded():
                effects = list(self._on_recorded(event))
            case PrunerAnswer(_, question, prune):
                effects = list(self._on_pruner_answer(question, prune))
            case TakeStacks():
                effects = list(self._watch.look(self.active_nodes, is_on_request=True))
            case m.Stop():
                self._interruption = None
                effects = list(self._stop(event))
            case Failure():
                effects = list(self._fail(event))
            case Timer():
                effects = list(self._on_timer(event))
            case _:
                assert_never(event)
        return [*effects, *self._answer_rank_0()]

    def _on_report(self, node: str, event: m.AttemptEvent) -> Effects:  # noqa: C901  # one short case for each event
        match event:
            case m.Prepared():
                self._prepared[node] = event
                if len(self._prepared) == len(self._layout.shares):
                    yield ReadyToStart()
            case m.Locked():  # it is the next node's turn to lock its devices
                if later := [name for name, share in self._layout.shares.items() if share.devices and name > node]:
                    yield Send(min(later), event)
            case m.OtherProgram(device, pid):
                self.other_programs[Place(node, device), pid] = event
            case m.Resolved(rank=0):
                self.state.resolved = event.values
                yield from self._send_to_all(event)
            case m.Resolved():
                if self._layout.first_node in self.active_nodes:
                    yield Send(self._layout.first_node, event)
            case m.Joining(rank):
                self.ranks.joins[rank] += 1
                yield from self._fail(self.ranks.find_hopeless_join())
            case m.Pruned():  # the user's code has raised `optuna.TrialPruned`; no `log_metrics` call waits
                yield from self._on_pruner_answer(question=0, prune=True)
            case m.Signalled():
                if self.status is JobStatus.RUNNING:
                    self._interruption = failures.from_signal(event, self._layout.where(node))
                    yield from self._stop(m.Stop(StopReason.INTERRUPT, self._grace_s))
            case m.TaskEnded():
                self._task_ended = event
            case m.CallingCallbacks():
                self.state.callbacks_ran = True
            case Seen():
                self._watch.on_seen(node, event)
                yield from self._conclude_looks()
            case m.Returned():
                yield from self._on_returned(event)
            case m.Raised():
                self.ranks.raised.add(event.rank)
                if not event.stopped:
                    yield from self._fail(failures.from_exception(event, self._layout.where(node), self.state.job.spec))
            case m.Exited():
                yield from self._on_exited(node, event)
            case m.Ended():
                yield from self._on_ended(node, event)
            case _:
                assert_never(event)

    def _on_timer(self, timer: Timer) -> Effects:
        match timer:
            case Timer.FENCE_PASSED:
                yield from self._start_ranks()
            case Timer.TIMEOUT:
                if self.status is JobStatus.RUNNING and not (self.ranks.all_finished or self._symptom):
                    failure = failures.from_timeout(self.state.job.timeout_s or 0, self.ranks.slowest())
                    yield from self._fail(failure, StopReason.TIMEOUT)
            case Timer.LOOK:
                if self.status is JobStatus.RUNNING:
                    yield from self._watch.look(self.active_nodes)
            case Timer.NO_CAUSE_FOUND:
                # The status stays RUNNING, since the cause may still be reported while the ranks stop.
                if self.status is JobStatus.RUNNING:
                    yield from self._send_stop(m.Stop(StopReason.FAILURE, self._grace_s))
            case Timer.SIGNAL_EXPLAINED:
                yield from self._end()
            case Timer.PEERS_TRUSTED:
                self._has_waited_for_peers = True
            case Timer.END_OVERDUE:
                yield from map(GiveUpNode, self.active_nodes)
            case _:
                assert_never(timer)

    def _on_recorded(self, recorded: StartRecorded) -> Effects:
        state, layout, stamp = self.state, self._layout, recorded.stamp
        now = datetime.fromtimestamp(recorded.first_started_at)
        port, restarts = self._prepared[layout.first_node].port, state.starts - 1
        self._start = m.Start(layout.master_addr, port, restarts, now, state.resolved, stamp, layout.is_on_cluster)
        if state.may_still_run and layout.is_on_cluster:
            yield SetTimer(Timer.FENCE_PASSED, _FENCE_WAIT_S)
        else:
            yield from self._start_ranks()

    def _start_ranks(self) -> Effects:
        if self._start and self.status is JobStatus.RUNNING:
            self.state.may_still_run = False
            yield from self._send_to_all(self._start)
            yield from self._watch.start()
            if timeout_s := self.state.job.timeout_s:
                yield SetTimer(Timer.TIMEOUT, timeout_s)

    def _conclude_looks(self) -> Effects:
        is_running = self.status is JobStatus.RUNNING and bool(self.active_nodes)
        yield from self._watch.conclude(self.active_nodes, is_running=is_running)
        yield from self._report_when_complete()
        if self._watch.hang and is_running and not self._symptom:  # after a symptom, the ranks are stopping already
            yield from self._fail(*self._watch.hang)

    def _on_pruner_answer(self, question: int, prune: bool) -> Effects:
        if prune and self.status is JobStatus.RUNNING:
            yield from self._stop(m.Stop(StopReason.PRUNE, self._grace_s, question=question))
        elif question and self.status is not JobStatus.PRUNED:  # in any other stop, the ranks go on, and may save
            yield from self._send_to_all(m.ContinueTrial(question))

    def _on_returned(self, event: m.Returned) -> Effects:
        if event.stopped:  # a task that returns because it was told to stop has not finished its work
            return
        self.ranks.returned[event.rank] = event
        yield from self._fail(self.ranks.find_hopeless_join())
        if event.rank != 0 and self.ranks.peers_returned:
            yield SetTimer(Timer.PEERS_TRUSTED, _PEER_EXIT_WAIT_S)

    def _on_exited(self, node: str, event: m.Exited) -> Effects:
        if self.ranks.is_clean(event):
            self.ranks.finished.append(event.rank)
            yield from self._fail(self.ranks.find_hopeless_join())
            if self.ranks.all_finished:
                yield SetTimer(Timer.END_OVERDUE, _END_WAIT_S)
            elif self.ranks.peers_finished:
                yield Send(self._layout.first_node, m.Release())
        elif event.rank not in self.ranks.raised and not event.stopped:
            spans_nodes = len(self._layout.shares) > 1
            failure = failures.from_exit(event, self._layout.where(node), spans_nodes)
            if failure.needs_other_ranks:
                yield from self._watch.look_before_stop(self.active_nodes)
            yield from self._fail(failure)

    def _on_ended(self, node: str, event: m.Ended) -> Effects:
        self.active_nodes.remove(node)
        has_finished = set(self._layout.shares[node].ranks) <= set(self.ranks.finished)
        if event.node_lost:
            if not has_finished:
                loss = Failure(f"node {node} {event.problem}", node_lost=True)
                self._interruption = loss if self._interruption else None
                yield from self._fail(loss)
        elif event.problem or not self.has_started:
            problem = event.problem or "it was stopped before its ranks started"
            yield from self._fail(Failure(f"{problem}{self._layout.where(node)}"))
        elif not has_finished:  # ranks on other nodes would wait for this node's ranks for ever
            yield SetTimer(Timer.NO_CAUSE_FOUND, _CAUSE_WAIT_S)
        yield from self._conclude_looks()  # this node will answer no more
        if self.active_nodes:
            return
        if self._interruption and not self._interruption.node_lost and not self.ranks.all_finished:
            # A scheduler signals ranks and launcher at once, and the ranks may end before the launcher has reacted.
            yield SetTimer(Timer.SIGNAL_EXPLAINED, _CAUSE_WAIT_S)
        else:
            yield from self._end()

    def _end(self) -> Effects:
        if self.ranks.all_finished and not self._has_fault:
            self.status = next_status(self.status, Step.FINISH)
        elif self._interruption:
            self.failure = self._interruption
            yield ReportFailure(self.failure)
        elif self._symptom:
            yield from self._stop_for(self.ranks.explain(*self._symptom), StopReason.FAILURE)
        else:  # no effect if the attempt has been stopped already, as by the pruner
            yield from self._stop_for(Failure("a node stopped its ranks by itself", rank=0), StopReason.INTERRUPT)
        yield EndAttempt()

    def _fail(self, failure: Failure | None, reason: StopReason = StopReason.FAILURE) -> Effects:
        self._has_fault |= failure is not None
        if failure and not failure.is_symptom:
            yield from self._stop_for(failure, reason)
        elif failure and not self._symptom:
            self._symptom = failure, next(iter(self.ranks.returned), None)
            yield SetTimer(Timer.NO_CAUSE_FOUND, _CAUSE_WAIT_S)

    def _stop_for(self, failure: Failure, reason: StopReason) -> Effects:
        """Only the first cause counts. Later failures are consequences of the stop."""
        if next_status(self.status, reason) is not self.status:
            self.failure = self._unreported = failure
            yield from self._stop(m.Stop(reason, self._grace_s))
            yield from self._report_when_complete()

    def _report_when_complete(self) -> Effects:
        if (failure := self._unreported) is None:
            return
        if failure.needs_other_ranks and self.ranks.world_size > 1:
            if self._watch.last_views is None:
                return
            failure = failures.with_other_ranks(failure, self._watch.last_views)
        self.failure, self._unreported = failure, None
        yield ReportFailure(failure)

    def _stop(self, stop: m.Stop) -> Effects:
        self.status = next_status(self.status, stop.reason)
        yield from self._send_stop(stop)

    def _send_stop(self, stop: m.Stop) -> Effects:
        yield from self._send_to_all(stop)
        yield SetTimer(Timer.END_OVERDUE, stop.grace_s + _END_WAIT_S)

    def _send_to_all(self, command: m.Command) -> Effects:
        return (Send(node, command) for node in self.active_nodes)

    def _answer_rank_0(self) -> Effects:
        node = self._layout.first_node
        if self._unreported:  # whether the job will run again is decided with that report
            return
        if self._task_ended and node in self.active_nodes and (end_answer := self._end_answer(self._task_ended)):
            self._task_ended = None
            yield AnswerRank0(node, end_answer)

    def _end_answer(self, task_ended: m.TaskEnded) -> m.EndAnswer | None:
        """What rank 0 may tell Hydra's `on_job_end`. None while another rank may still fail the job."""
        title, rank_0_finished = self.state.job.title, not task_ended.stopped and 0 not in self.ranks.raised
        if self.state.callbacks_ran or self._interruption or (self._symptom and self.status is JobStatus.RUNNING):
            return m.EndAnswer(is_final=False)
        if self.failure:
            return m.EndAnswer(True, f"{title} {self.status}: {self.failure.summary}")
        if self.status is JobStatus.PRUNED:
            return m.EndAnswer(is_final=True)
        if self.status is not JobStatus.RUNNING:  # if rank 0 was not cut short, the job may yet be done
            return m.EndAnswer(not rank_0_finished, f"{title} was interrupted.")
        peers_finished = self._has_waited_for_peers or self.ranks.peers_finished
        return m.EndAnswer(is_final=True) if rank_0_finished and peers_finished else None
