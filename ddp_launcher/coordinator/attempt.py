"""Watching one attempt of one job across its nodes. One loop owns its state; all else arrives as an event."""

import queue
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ddp_launcher import protocol as m
from ddp_launcher.coordinator import failure as failures
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.nodes import Nodes

# A rank's error about a lost peer can be faster than the news of what happened to that peer.
_SETTLE_S = 1


@dataclass(frozen=True)
class Outcome:
    """Done with a `result`, failed with a `failure`, and interrupted with neither."""

    result: m.Returned | None
    failure: Failure | None
    ranks_ran_apart: bool = False
    callbacks_ran: bool = False


class Observer(Protocol):
    def start_time(self) -> float:
        """When the ranks may start, on the monotonic clock."""

    def starting(self, master_addr: str, master_port: int) -> m.Start | None:
        """None calls the attempt off."""

    def resolved(self, values: bytes) -> None: ...

    def failed(self, failure: Failure) -> None: ...


class Attempt:
    def __init__(self, nodes: Nodes, job: Job, shares: dict[int, m.Share], grace_s: float, observer: Observer) -> None:
        self._nodes, self._job, self._shares = nodes, job, shares
        self._grace_s, self._observer = grace_s, observer
        self._events: queue.SimpleQueue[tuple[int, m.Event | m.Stop]] = queue.SimpleQueue()
        self._timers: dict[Callable[[], None], float] = {}
        self._active = set(shares)
        self._ports: dict[int, int | None] = {}
        self._world_size = sum(len(share.ranks) for share in shares.values())
        self._joins: Counter[int] = Counter()
        self._returned: dict[int, m.Returned] = {}
        self._exited: list[int] = []  # those that ended well, in order
        self._raised: set[int] = set()
        self._callbacks_ran = False
        self._failure: Failure | None = None
        self._left_first: int | None = None  # a rank that had returned when a peer missed somebody
        self._interrupted = False

    def interrupt(self, stop: m.Stop) -> None:
        self._events.put((-1, stop))

    def run(self, base_port: int) -> Outcome:
        with self._nodes.subscription(self._shares, self._events.put) as self._id:
            for node, share in self._shares.items():
                self._nodes.send(node, self._id, m.Prepare(self._job.spec, share, base_port))
            while self._active:
                self._step()
        complete = len(self._exited) == self._world_size
        if not (complete or self._failure or self._interrupted):
            self._fail(Failure("its ranks were stopped by a signal from outside the launcher", rank=0))
        if self._failure and self._failure.is_symptom:
            self._confirm(self._failure)
        result = self._returned[0] if complete and not self._failure else None
        formed_group = any(returned.formed_group for returned in self._returned.values())
        return Outcome(result, self._failure, self._world_size > 1 and not formed_group, self._callbacks_ran)

    def _step(self) -> None:
        action = min(self._timers, key=self._timers.__getitem__, default=None)
        try:
            node, event = self._events.get(timeout=action and max(0, self._timers[action] - time.monotonic()))
        except queue.Empty:
            assert action
            del self._timers[action]
            action()
            return
        match event:
            case m.Stop():
                self._interrupted = True
                if self._failure and self._failure.is_symptom:  # of the same signal, reaching a rank first
                    self._failure = None
                self._stop(event)
            case m.Prepared():
                self._on_prepared(node, event)
            case m.Resolved():
                self._observer.resolved(event.values)
                self._send_all(event)
            case m.Joining():
                self._joins[event.rank] += 1
                self._check_joins()
            case m.Returned():
                self._on_returned(event)
            case m.Raised():
                self._on_raised(node, event)
            case m.Exited():
                self._on_exited(node, event)
            case m.Ended():
                self._on_ended(node, event)

    def _send_all(self, command: m.Command) -> None:
        for node in self._active:
            self._nodes.send(node, self._id, command)

    def _stop(self, stop: m.Stop | None = None) -> None:
        self._timers.clear()
        self._send_all(stop or m.Stop(signal.SIGTERM, self._grace_s))

    def _on_prepared(self, node: int, event: m.Prepared) -> None:
        self._ports[node] = event.port
        if len(self._ports) == len(self._shares) and not (self._failure or self._interrupted):
            self._timers[self._start] = self._observer.start_time()

    def _start(self) -> None:
        first = next(iter(self._shares))
        start = self._observer.starting(
            self._nodes.address(first, alone=len(self._shares) == 1), self._ports[first] or 0
        )
        if start is None:
            self._interrupted = True
            self._stop()
            return
        self._send_all(start)
        if self._job.timeout_s:
            self._timers[self._time_out] = time.monotonic() + self._job.timeout_s

    def _time_out(self) -> None:
        self._stop(m.Stop(signal.SIGTERM, self._grace_s, dump_stacks=True))
        late = min(set(range(self._world_size)) - set(self._exited), default=None)
        if late is not None:
            self._fail(failures.from_timeout(self._job.timeout_s or 0, late))

    def _on_returned(self, event: m.Returned) -> None:
        self._callbacks_ran |= event.rank == 0
        # A task that returns because it was told to stop has not finished its work.
        if not event.stopped:
            self._returned[event.rank] = event
            if len(self._returned) - (0 in self._returned) == self._world_size - 1 and event.rank != 0:
                self._nodes.send(next(iter(self._shares)), self._id, m.Release())

    def _on_raised(self, node: int, event: m.Raised) -> None:
        self._raised.add(event.rank)
        self._callbacks_ran |= event.rank == 0 and event.callbacks_ran
        if not event.stopped:
            self._fail(failures.from_exception(event, self._nodes.where(node), self._job.spec))

    def _on_exited(self, node: int, event: m.Exited) -> None:
        if event.code == 0 and (event.rank in self._returned or (event.rank != 0 and not event.stopped)):
            self._exited.append(event.rank)
            self._check_joins()
        elif event.rank not in self._raised and not event.stopped:
            self._fail(failures.from_exit(event, self._nodes.where(node), spans_nodes=len(self._shares) > 1))

    def _on_ended(self, node: int, event: m.Ended) -> None:
        if node not in self._active:
            return
        self._active.remove(node)
        if event.node_lost:
            if not set(self._shares[node].ranks) <= set(self._exited):
                self._fail(Failure(f"node {self._nodes.name(node)} {event.problem}", node_lost=True))
        elif event.problem:
            self._fail(Failure(f"{event.problem}{self._nodes.where(node)}"))
        elif not set(self._shares[node].ranks) <= set(self._exited):
            self._timers.setdefault(self._stop, time.monotonic() + _SETTLE_S)

    def _check_joins(self) -> None:
        """A rank that waits to form a group with one that has ended would wait for torch's half hour."""
        if self._exited and self._joins:
            waiting, most = self._joins.most_common(1)[0]
            ended = min(self._exited, key=self._joins.__getitem__)
            if self._joins[ended] < most and waiting not in self._exited:
                self._fail(failures.from_early_end(ended, waiting))

    def _fail(self, failure: Failure) -> None:
        if self._interrupted or (self._failure and (failure.is_symptom or not self._failure.is_symptom)):
            return
        self._failure = failure
        if failure.is_symptom:
            self._left_first = next(iter(self._returned), None)
            self._timers[self._stop] = time.monotonic() + _SETTLE_S
        else:
            self._stop()
            self._observer.failed(failure)

    def _confirm(self, symptom: Failure) -> None:
        """No better cause has turned up, unless a rank simply left."""
        silent = [rank for rank in self._exited if rank not in self._returned]  # by os._exit(0)
        left = next(iter(silent), self._left_first)
        if left is not None and symptom.raised:
            self._failure = failures.from_early_end(left, symptom.raised.rank)
        self._observer.failed(self._failure or symptom)
