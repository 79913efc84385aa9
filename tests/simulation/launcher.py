"""One run of a sweep: the real coordinator, with a grid or a search as its client, and a job store."""

import copy
import math
from collections import deque
from dataclasses import replace
from unittest import mock

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.grants import GrantPlacer
from ddp_launcher.coordinator.placement import Placer
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.plan import Planner
from ddp_launcher.lifecycle import JobStatus, StopReason, next_status
from ddp_launcher.protocol import node as m
from ddp_launcher.store.records import Stored
from fake_sweep import FakeConfigs
from simulation.checks import Checks
from simulation.engine import Engine, shape_of
from simulation.node import Node
from simulation.world import Wire

SWEEP_DIR = "/simulated"  # it is never made
FENCE_S = 2  # from a new attempt's record until a lost node has killed the old attempt's ranks


class Configs(FakeConfigs):
    def __init__(self, sweep, run_id):
        self._sweep, self._run_id = sweep, run_id
        self._by_override = {f"config={config.name}": config for config in sweep.configs}

    def compose(self, given, num, folder=None):
        config = self._by_override[given[0]]
        return config.as_job(num, folder or f"{SWEEP_DIR}/{num}", f"{self._run_id}/{num}", self._sweep.is_search)


class Launcher:
    def __init__(self, sweep, on_end):
        self.sweep, self.world, self.settings, self._on_end = sweep, sweep.world, sweep.settings, on_end
        self.jobs = {}  # each job and its script, by number
        self.truths = {}  # by attempt
        self.nodes, self.checks = [], Checks(self)
        self.is_killed = self.has_ended = self._awaits_slot = False
        self._to_submit, self._unfinished, self._records = deque(enumerate(sweep.configs)), 0, {}
        self._to_subscribers, self._to_disk = Wire(self.world), Wire(self.world)
        self._timer_at, self._run_id = math.inf, next(self.world.ids)
        self._planner = Planner(_open_folder(sweep.disk), Configs(sweep, self._run_id), self.settings)
        self._planner.expect({num: [] for num, _ in self._to_submit})
        self._coordinator = Coordinator(self.settings, self._make_placer(), self._publish)
        self._engine = Engine(self, sweep.machines) if sweep.has_engine else None
        for machine in () if sweep.has_engine else sweep.machines:
            if not machine.is_gone:
                Node(self, machine, machine.info)
        self._submit_next()

    def _make_placer(self):
        if self.sweep.has_engine:
            return GrantPlacer(self.settings.n_jobs, self.settings.jobs_per_device, 1, shape_of)
        placer = Placer(self.settings.n_jobs, self.settings.jobs_per_device, fewest_nodes=1)
        placer.is_cluster, placer.waits_for_nodes_s = self.sweep.is_cluster, self.sweep.waits_for_nodes_s
        return placer

    def kill(self):
        """Nothing reaches the disk any more. Nodes that still hear the leader end their ranks within a second."""
        self.is_killed = True
        self._end()

    def _end(self):
        self.has_ended = True
        for node in self.nodes:
            if not node.is_lost:
                self.world.after(self.world.up_to(1), node.close)
        self._on_end(self)

    # The loop.

    def post(self, message):
        if not self.is_killed:
            self.world.trace(self.sweep.name, message)
            self.checks.on_input(message)
            self._coordinator.advance(self.world.now)
            self._coordinator.handle(message)
            self._run_timers()

    def _run_timers(self):
        delay_s = self._coordinator.advance(self.world.now)
        if delay_s is not None and self.world.now + delay_s < self._timer_at - 1e-3:
            self._timer_at = self.world.now + delay_s + 1e-6
            self.world.at(self._timer_at, self._wake)

    def _wake(self):
        if self.world.now >= self._timer_at and not self.has_ended:
            self._timer_at = math.inf
            self._run_timers()

    def _publish(self, event):
        self.world.trace("  published", event)
        self.checks.on_event(event)
        self._to_subscribers.send(self._on_event, event)

    # The client.

    def _submit_next(self):
        """A grid submits all its jobs. A search submits one, and asks for a slot for the next."""
        while self._to_submit and not self._awaits_slot:
            num, config = self._to_submit.popleft()
            planned = self._planner.plan([f"config={config.name}"], num)
            self.checks.on_planned(config, planned)
            if planned.is_kept:
                continue
            job, record = planned.job, planned.record
            self._records[job.num], record.job, record.run = record, job.num, self._planner.earlier.run
            self.jobs[job.num], self._unfinished = (job, config.script), self._unfinished + 1
            unfinished = JobStatus.INTERRUPTED if record.attempts else JobStatus.WAITING
            self.post(inputs.Submit(job, record.status if record.status is JobStatus.FAILED else unfinished))
            if self.sweep.is_search and self._to_submit:
                self._awaits_slot = True
                self.post(inputs.RequestSlot(job.demand, count=len(self._to_submit)))
        if not (self._unfinished or self._awaits_slot):
            self._to_disk.send(lambda: self.is_killed or self._end())

    def _on_event(self, event):
        if self.is_killed:
            return
        match event:
            case events.JobQueued(job) | events.JobHeld(job):
                self._save(job, JobStatus.WAITING)
            case events.JobStarting(job, attempt_id):
                self._records[job.num].attempts += 1
                self._save(job, JobStatus.RUNNING, attempt_id)
            case events.JobEnded(job, status):
                self._save(job, status)
                self._unfinished -= 1
                self._submit_next()
            case events.SlotFree():
                self._awaits_slot = False
                self._submit_next()
            case events.MetricsLogged(_, attempt_id, metrics):
                self.post(inputs.PrunerAnswer(attempt_id, metrics.question, prune=self.world.chance(0.3)))
            case events.GrantsReviewed():
                self._engine.on_reviewed(event)

    # The job store.

    def _save(self, job, status, attempt_id=None):
        record = self._records[job.num]
        record.status = status
        self._to_disk.send(self._write, record.id, copy.copy(record), attempt_id)

    def _write(self, name, record, attempt_id):
        if self.is_killed:
            return
        self.sweep.disk[name] = record
        if record.status in (JobStatus.DONE, JobStatus.PRUNED):
            self.sweep.finished.add(record.fingerprint)
        if attempt_id is not None:
            for worker in self.sweep.workers[record.fingerprint]:
                if (worker.launcher is not self or worker.id < attempt_id) and not worker.is_over:
                    self.world.seen.add("fenced")
                    self.world.after(FENCE_S, worker.end)
            self.post(inputs.StartRecorded(attempt_id, m.Stamp(name, self.world.now), first_started_at=0))


def _open_folder(disk):
    """As `SweepFolder` does, it forgets the jobs that never started, and takes running jobs for interrupted."""
    for name in [name for name, record in disk.items() if not record.attempts]:
        del disk[name]
    records = [replace(record, status=next_status(record.status, StopReason.INTERRUPT)) for record in disk.values()]
    with mock.patch("ddp_launcher.history.earlier.read_stored", lambda _: Stored(records, [], [])):
        return EarlierRuns(SWEEP_DIR, resume=True)
