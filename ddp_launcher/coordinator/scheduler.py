"""Running jobs as resources come free. joblib's threads do the watching; no user code runs in them."""

import logging
import queue
import signal
import threading
import traceback
from collections.abc import Iterable

from ddp_launcher import protocol as m
from ddp_launcher.coordinator.attempt import Attempt, Outcome
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.nodes import Nodes
from ddp_launcher.coordinator.placement import Demand, Lease, Placer
from ddp_launcher.coordinator.stagger import Stagger
from ddp_launcher.coordinator.tracker import Tracker
from ddp_launcher.node.ports import DEFAULT_BASE
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.guest import import_joblib
from ddp_launcher.system.process import signal_for_ranks

log = logging.getLogger(__name__)

_NO_GROUP = (
    "Job {num} had several ranks, but none formed a process group, so each probably trained a model of its own. "
    "The usual causes: no call to init_process_group(); Lightning without strategy='ddp' and devices equal to "
    "nproc_per_node; Accelerator() on the CPU without cpu=True; transformers' Trainer without use_cpu=True."
)


class Scheduler:
    def __init__(self, nodes: Nodes, settings: SweepSettings, fewest_nodes: int) -> None:
        self.placer: Placer[Tracker] = Placer(nodes.infos, settings.n_jobs, settings.jobs_per_device, fewest_nodes)
        self.finished: queue.SimpleQueue[Tracker] = queue.SimpleQueue()
        self.stagger = Stagger(settings.stagger_s)
        self.batch_size = 1  # the largest so far, so that a short last batch keeps its thread count
        self.stop_signal: int | None = None
        self._nodes, self._settings = nodes, settings
        self._changed = threading.Condition()
        self._attempts: dict[Tracker, Attempt] = {}
        self._workers: list[Iterable[None]] = []
        self._worker_count = 0
        self._halted = self._closed = self._warned_of_no_group = False
        self._losses: list[str] = []
        nodes.on_lost = self._on_node_lost

    def warm_up(self, job: Job) -> None:
        for index, node in list(self.placer.nodes.items()):
            threads = self.placer.threads(job.demand, node, self.batch_size)
            self._nodes.send(index, -1, m.Warm(job.spec.env_set, threads))

    def submit(self, tracker: Tracker) -> None:
        demand = tracker.job.demand
        with self._changed:
            if self._halted:
                self._finish(tracker, None)
            elif not self.placer.can_ever_run(demand):
                self._finish(tracker, self._stranded())
            else:
                self.placer.add(tracker, demand)
                self._changed.notify()
                self._hire_if_needed(demand)

    def _hire_if_needed(self, demand: Demand) -> None:
        """One worker for each slot. Jobs of different sizes may fill gaps, and so need more than any one size."""
        if len(self._attempts) == self._worker_count and self.placer.could_start_another():
            count = max(1, min(self.batch_size, self.placer.most_at_once(demand)) - self._worker_count)
            self._worker_count += count
            joblib = import_joblib()
            # With n_jobs=1 joblib would run in the caller. As a generator it does not poll until it is read.
            parallel = joblib.Parallel(
                max(2, count), backend="threading", batch_size=1, pre_dispatch="all", return_as="generator"
            )
            self._workers.append(parallel(joblib.delayed(self._work)() for _ in range(count)))

    def halt(self) -> None:
        """Start no further job."""
        with self._changed:
            self._halted = True
            for tracker in self.placer.clear():
                self._finish(tracker, None)

    def interrupt(self, signum: int) -> None:
        with self._changed:
            # Engines send SIGTERM by more than one way, so only a second Ctrl-C means haste.
            hurry = self.stop_signal is not None and signum == signal.SIGINT
            self.stop_signal = self.stop_signal or signum
            stop = m.Stop(signal_for_ranks(signum), 0 if hurry else self._settings.grace_s)
            for attempt in self._attempts.values():
                attempt.interrupt(stop)
            self.halt()

    def close(self) -> None:
        with self._changed:
            self.interrupt(signal.SIGTERM)
            self._closed = True
            self._changed.notify_all()
        for workers in self._workers:
            list(workers)

    def _work(self) -> None:
        while taken := self._take():
            tracker, attempt = taken
            try:
                outcome = attempt.run(self._settings.master_port or DEFAULT_BASE)
            except Exception:  # a fault of ours must not leave the sweep waiting for this job
                failure = Failure("the launcher failed", detail=traceback.format_exc())
                tracker.report(failure)
                outcome = Outcome(None, failure)
            self._conclude(tracker, outcome)

    def _take(self) -> tuple[Tracker, Attempt] | None:
        with self._changed:
            while not (taken := self.placer.take()):
                if self._closed:
                    return None
                self._changed.wait()
            tracker, lease = taken
            shares = self._shares(tracker.job.demand, lease)
            attempt = Attempt(self._nodes, tracker.job, shares, self._settings.grace_s, _Observer(self, tracker, lease))
            self._attempts[tracker] = attempt
            self._hire_if_needed(tracker.job.demand)
            self._changed.notify()  # what came free may be enough for another job
            return tracker, attempt

    def _shares(self, demand: Demand, lease: Lease) -> dict[int, m.Share]:
        shares, first = {}, 0
        world_size = sum(part.ranks for part in lease)
        for group_rank, part in enumerate(lease):
            node = self._nodes.infos[part.node]
            has_devices = node.devices or node.chose_devices or demand.devices is not None
            shares[part.node] = m.Share(
                group_rank=group_rank,
                group_world_size=len(lease),
                ranks=range(first, first + part.ranks),
                world_size=world_size,
                devices=part.devices if has_devices else None,
                threads=self.placer.threads(demand, node, self.batch_size),
            )
            first += part.ranks
        return shares

    def _conclude(self, tracker: Tracker, outcome: Outcome) -> None:
        failure, job = outcome.failure, tracker.job
        tracker.callbacks_ran = outcome.callbacks_ran
        # Before the lease is freed, so that a killed launcher loses at most the running jobs.
        tracker.settle(outcome.result, failure)
        with self._changed:
            del self._attempts[tracker]
            self.placer.release(tracker)
            self._changed.notify()
            retry = failure is not None and self._may_retry(tracker, failure)
            if retry:
                tracker.restarts_left -= not (failure and failure.node_lost)
                tracker.mark_waiting()
                self.placer.add(tracker, job.demand, first=True)
        if retry:
            log.warning(f"{tracker.title} starts again, as attempt {tracker.starts + 1}")
            return
        if outcome.result and outcome.ranks_ran_apart and not self._warned_of_no_group:
            self._warned_of_no_group = True
            log.warning(_NO_GROUP.format(num=job.spec.num))
        self.finished.put(tracker)

    def _may_retry(self, tracker: Tracker, failure: Failure) -> bool:
        # A lost node is not the job's fault, and costs it no restart.
        allowed = failure.node_lost or tracker.restarts_left > 0
        return allowed and not self._halted and self.placer.can_ever_run(tracker.job.demand)

    def on_failure(self, tracker: Tracker, failure: Failure) -> None:
        with self._changed:
            if self._settings.on_failure == "stop" and not self._may_retry(tracker, failure):
                self.halt()
        tracker.report(failure)

    def start(self, tracker: Tracker, lease: Lease, master_addr: str, master_port: int) -> m.Start | None:
        hosts = [self._nodes.name(part.node) for part in lease] if len(self._nodes.infos) > 1 else []
        return self.stagger.in_turn(
            lambda: None if self._halted else tracker.start(lease, hosts, master_addr, master_port)
        )

    def _on_node_lost(self, index: int, reason: str) -> None:
        with self._changed:
            if index not in self.placer.nodes or self.stop_signal:
                return
            self._losses.append(f"node {self._nodes.name(index)} {reason}")
            log.warning(f"Going on without {self._nodes.name(index)}, which {reason}")
            for tracker in self.placer.remove_node(index):
                self._finish(tracker, self._stranded())
            self._changed.notify()

    def _stranded(self) -> Failure:
        return Failure(f"it does not fit on the nodes that are left: {'; '.join(self._losses)}", node_lost=True)

    def _finish(self, tracker: Tracker, failure: Failure | None) -> None:
        """End a job that is not running."""
        if failure:
            tracker.report(failure)
        tracker.settle(None, failure or tracker.failure)
        self.finished.put(tracker)


class _Observer:
    def __init__(self, scheduler: Scheduler, tracker: Tracker, lease: Lease) -> None:
        self._scheduler, self._tracker, self._lease = scheduler, tracker, lease

    def start_time(self) -> float:
        return self._scheduler.stagger.book()

    def starting(self, master_addr: str, master_port: int) -> m.Start | None:
        return self._scheduler.start(self._tracker, self._lease, master_addr, master_port)

    def resolved(self, values: bytes) -> None:
        self._tracker.resolved = values

    def failed(self, failure: Failure) -> None:
        self._scheduler.on_failure(self._tracker, failure)
