"""One attempt of one job, across its nodes: how far it is, and the first true cause if it fails."""

import contextlib
import sched
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING

from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.events import JobStarting
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import JobState
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.rank import HangUp, Lagging

if TYPE_CHECKING:
    from ddp_launcher.coordinator.coordinator import Coordinator

# A rank's error about a lost peer can be faster than the news of what happened to that peer.
_CAUSE_WAIT_S = 1
# For an earlier attempt on a lost node to see this one's record, and end. See node/supervisor/fence.py.
_FENCE_WAIT_S = 3
# A rank may still fail as it exits, but its exit may also be waiting for rank 0's.
_PEER_EXIT_WAIT_S = 1
# For all ranks of a pruned job to leave their task. If they do, collectives in their `finally` still work.
_UNWIND_WAIT_S = 1
# Beyond the grace period. A node that works has killed the ranks, or given up on them, well before.
_END_WAIT_S = 120


class Attempt:
    def __init__(
        self,
        attempt_id: int,
        state: JobState,
        shares: dict[str, m.NodeShare],
        master_addr: str,
        coordinator: "Coordinator",
    ) -> None:
        self.id, self.state, self.job = attempt_id, state, state.job
        self.has_started = self.is_stopping = False
        self.failure: Failure | None = None
        self._shares, self._master_addr, self._coordinator = shares, master_addr, coordinator
        self._first_node = next(iter(shares))  # rank 0's
        self._world_size = shares[self._first_node].world_size
        self._active = list(shares)
        self._timers: dict[Callable[[], None], sched.Event] = {}
        self._prepared: dict[str, m.Prepared] = {}
        self._joins: Counter[int] = Counter()
        self._returned: dict[int, m.Returned] = {}
        self._exited: list[int] = []  # those that ended well, in order
        self._raised: set[int] = set()
        self._unwinding: set[int] = set()  # those that have heard of a pruning
        self._lagging: set[int] = set()  # those that are to hear of it where rank 0 did
        self._left_first: int | None = None  # a rank that had returned when a peer missed somebody
        self._stamp: m.Stamp | None = None
        self._question: m.TaskEnded | None = None  # until it is answered
        self._cancelled = self._peers_trusted = False
        for node, share in shares.items():
            coordinator.send(node, attempt_id, m.Prepare(self.job.spec, share, coordinator.settings.master_port))

    @property
    def result(self) -> m.Returned | None:
        is_whole = len(self._exited) == self._world_size and self.state.stopped_as != "pruned"
        return self._returned[0] if is_whole and not self.failure else None

    @property
    def ranks_ran_apart(self) -> bool:
        formed_group = any(returned.formed_group for returned in self._returned.values())
        return self.result is not None and self._world_size > 1 and not formed_group

    def announce(self) -> JobStarting:
        """From here on, the attempt counts as started."""
        self.has_started = True
        self.state.starts += 1
        name_hosts = self._coordinator.is_cluster
        devices = [
            f"{node}:{device}" if name_hosts else device
            for node in self._shares
            for device in self._prepared[node].devices
        ]
        first, hosts = self._prepared[self._first_node], list(self._shares)
        return JobStarting(
            self.job, self.id, self._world_size, first.port, hosts, devices, first.threads, first.versions, name_hosts
        )

    def start(self, stamp: m.Stamp) -> None:
        self._stamp = stamp
        if self.state.may_still_run and self._coordinator.is_cluster:
            self._after(_FENCE_WAIT_S, self._start_ranks)
        else:
            self._start_ranks()

    def _start_ranks(self) -> None:
        assert self._stamp
        if self.is_stopping:
            return
        state, port = self.state, self._prepared[self._first_node].port
        state.may_still_run = False
        state.first_start = state.first_start or datetime.fromtimestamp(self._stamp.started_at)
        restarts, is_on_cluster = state.starts - 1, self._coordinator.is_cluster
        self.send_all(
            m.Start(self._master_addr, port, restarts, state.first_start, state.resolved, self._stamp, is_on_cluster)
        )
        if self.job.timeout_s:
            self._after(self.job.timeout_s, self._time_out)

    def cancel(self, stop: m.Stop) -> None:
        self._cancelled = True
        if self.failure and self.failure.is_symptom:  # of the same signal, which reached a rank first
            self.failure = None
        self._stop(stop)
        self._give_verdict()

    def prune(self, question: int = 0) -> bool:
        """False if the job is ending for another reason already."""
        if not (self._cancelled or (self.failure and not self.failure.is_symptom)):
            self.state.cancelled, self.state.stopped_as = True, "pruned"
            self.cancel(m.Stop(StopReason.PRUNE, self._coordinator.settings.grace_s, question=question))
            self._after(_UNWIND_WAIT_S, self._hang_up)
        return self.state.stopped_as == "pruned"

    def _on_pruned(self, event: m.Pruned) -> None:
        self._unwinding.add(event.rank)
        self.prune()

    def _on_lagging(self, event: Lagging) -> None:
        self._lagging.add(event.rank)
        self._after(self._coordinator.settings.grace_s / 2 + _UNWIND_WAIT_S, self._hang_up_on_lagging)

    def _hang_up(self) -> None:
        if len(self._unwinding | self._lagging) < self._world_size:
            self.send_all(HangUp())

    def _hang_up_on_lagging(self) -> None:
        self._lagging.clear()
        self._hang_up()

    def lose_node(self, node: str, reason: str) -> None:
        self.state.may_still_run |= self.has_started and node in self._active
        self.on_event(node, m.Ended(reason, node_lost=True))

    def on_event(self, node: str, event: object) -> None:  # noqa: C901  # one short case for each event
        if node not in self._active:
            return
        match event:
            case m.Prepared():
                self._on_prepared(node, event)
            case m.Locked():
                if later := [name for name, share in self._shares.items() if share.devices and name > node]:
                    self._coordinator.send(min(later), self.id, event)
            case m.Resolved():
                self.state.resolved = event.values
                self.send_all(event)
            case m.Joining():
                self._joins[event.rank] += 1
                self._check_joins()
            case m.Pruned():
                self._on_pruned(event)
            case Lagging():
                self._on_lagging(event)
            case m.TaskEnded():
                self._question = event
            case m.CallingCallbacks():
                self.state.callbacks_ran = True
            case m.Returned():
                self._on_returned(event)
            case m.Raised():
                self._on_raised(node, event)
            case m.Exited():
                self._on_exited(node, event)
            case m.Ended():
                self._on_ended(node, event)
        self._give_verdict()

    def _on_prepared(self, node: str, event: m.Prepared) -> None:
        self._prepared[node] = event
        if len(self._prepared) == len(self._shares):
            self._coordinator.on_prepared(self)

    def _on_returned(self, event: m.Returned) -> None:
        # A task that returns because it was told to stop has not finished its work.
        if not event.stopped:
            self._returned[event.rank] = event
            self._check_joins()
            if event.rank != 0 and len(self._returned.keys() - {0}) == self._world_size - 1:
                self._after(_PEER_EXIT_WAIT_S, self._trust_peers)

    def _on_raised(self, node: str, event: m.Raised) -> None:
        self._raised.add(event.rank)
        if not event.stopped:
            self._fail(failures.from_exception(event, self._coordinator.where(node), self.job.spec))

    def _on_exited(self, node: str, event: m.Exited) -> None:
        if event.code == 0 and (event.rank in self._returned or (event.rank != 0 and not event.stopped)):
            self._exited.append(event.rank)
            self._check_joins()
            if len(self._exited) == self._world_size - 1 and 0 not in self._exited:
                self._coordinator.send(self._first_node, self.id, m.Release())
            if len(self._exited) == self._world_size and not self.failure:
                self._cancel_timer(self._time_out)
                self._after(_END_WAIT_S, self._give_up)
        elif event.rank not in self._raised and not event.stopped:
            self._fail(failures.from_exit(event, self._coordinator.where(node), spans_nodes=len(self._shares) > 1))

    def _on_ended(self, node: str, event: m.Ended) -> None:
        self._active.remove(node)
        is_complete = set(self._shares[node].ranks) <= set(self._exited)
        if event.node_lost:
            if not is_complete:
                self._fail(Failure(f"node {node} {event.problem}", node_lost=True))
        elif event.problem:
            self._fail(Failure(f"{event.problem}{self._coordinator.where(node)}"))
        elif not is_complete:
            self._after(_CAUSE_WAIT_S, self._stop)
        if not self._active:
            self._finish()

    def _finish(self) -> None:
        if not (self.result or self.failure):
            self._fail(Failure("its ranks were stopped by a signal from outside the launcher", rank=0))
        if self.failure and self.failure.is_symptom:  # no better cause has turned up, unless a rank simply left
            silent = [rank for rank in self._exited if rank not in self._returned]  # by os._exit(0)
            left = next(iter(silent), self._left_first)
            if left is not None and self.failure.raised:
                self.failure = failures.from_early_end(left, self.failure.raised.rank)
            self._coordinator.on_failure(self, self.failure)
        for action in list(self._timers):
            self._cancel_timer(action)
        self._coordinator.on_ended(self)

    def _trust_peers(self) -> None:
        self._peers_trusted = True
        self._give_verdict()

    def _give_verdict(self) -> None:
        if self._question and self._first_node in self._active and (verdict := self._verdict(self._question)):
            self._question = None
            self._coordinator.send(self._first_node, self.id, verdict)

    def _verdict(self, question: m.TaskEnded) -> m.Verdict | None:
        """What rank 0 may tell the callbacks. None while the other ranks can still change it."""
        if self.state.callbacks_ran:
            return m.Verdict(is_final=False)
        if failure := self.failure:
            is_final = not (failure.is_symptom or self._coordinator.will_retry(self.state, failure))
            return m.Verdict(is_final, f"{self.job.title} failed: {failure.summary}")
        if self.state.stopped_as == "pruned":
            return m.Verdict(is_final=True)
        rank_0_finished = not question.stopped and 0 not in self._raised
        if self._cancelled:
            return m.Verdict(not rank_0_finished, f"{self.job.title} was interrupted.")
        peers_finished = self._peers_trusted or len(self._exited) == self._world_size - 1
        return m.Verdict(is_final=True) if rank_0_finished and peers_finished else None

    def _check_joins(self) -> None:
        """A rank that waits to form a group with one that has ended would wait for torch's half hour."""
        if (finished := [*self._exited, *self._returned]) and self._joins:
            waiting, most = self._joins.most_common(1)[0]
            ended = min(finished, key=self._joins.__getitem__)
            if self._joins[ended] < most and waiting not in finished:
                self._fail(failures.from_early_end(ended, waiting))

    def _time_out(self) -> None:
        self._stop(m.Stop(StopReason.TIMEOUT, self._coordinator.settings.grace_s))
        running = set(range(self._world_size)) - set(self._exited)
        late = min(running, key=lambda rank: (rank in self._returned, rank), default=0)
        self._fail(failures.from_timeout(self.job.timeout_s or 0, late))

    def _fail(self, failure: Failure) -> None:
        """The first cause stands. A symptom stands only until a cause turns up."""
        if self._cancelled or (self.failure and (failure.is_symptom or not self.failure.is_symptom)):
            return
        self.failure = failure
        if failure.is_symptom:
            self._left_first = next(iter(self._returned), None)
            self._after(_CAUSE_WAIT_S, self._stop)
        else:
            self._stop()
            self._coordinator.on_failure(self, failure)
        self._give_verdict()

    def _stop(self, stop: m.Stop | None = None) -> None:
        stop = stop or m.Stop(StopReason.FAILURE, self._coordinator.settings.grace_s)
        self.is_stopping = True
        self._cancel_timer(self._time_out)
        self._after(stop.grace_s + _END_WAIT_S, self._give_up)
        self.send_all(stop)

    def _give_up(self) -> None:
        for node in list(self._active):
            self._coordinator.lose_node(node, f"did not report the end of job {self.job.num}")

    def send_all(self, command: m.Command) -> None:
        for node in self._active:
            self._coordinator.send(node, self.id, command)

    def _after(self, delay_s: float, action: Callable[[], None]) -> None:
        """Each action has at most one timer: the first that was set."""
        if action not in self._timers:
            self._timers[action] = self._coordinator.timers.enter(delay_s, 0, action)

    def _cancel_timer(self, action: Callable[[], None]) -> None:
        if timer := self._timers.pop(action, None):
            with contextlib.suppress(ValueError):  # it has run
                self._coordinator.timers.cancel(timer)
