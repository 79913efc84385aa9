"""Draws a schedule: machines, and one or two sweeps of a few jobs, with their resumes."""

import functools
from collections import defaultdict
from dataclasses import dataclass

from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings
from simulation.launcher import Launcher
from simulation.node import draw_machine
from simulation.rank import Script
from simulation.troubles import strike
from simulation.world import World

_settings = functools.cache(SweepSettings)


@dataclass(frozen=True)
class Config:
    name: str
    demand: Demand
    max_restarts: int
    timeout_s: float | None
    script: Script
    fails_on_stall: bool

    def as_job(self, num, folder, run_id, is_trial):
        metric = "loss" if is_trial else None
        spec = m.JobSpec(num, run_id, b"", folder, {}, False, "auto", 1, self.max_restarts, watched_metric=metric)
        given = [f"config={self.name}"]
        return Job(
            spec, given, given, self.demand, self.timeout_s, self.name, stall_s=20, fails_on_stall=self.fails_on_stall
        )


class Sweep:
    """What lasts from one run of a sweep to its resume."""

    def __init__(self, world, name, machines, job_count, *, has_engine, has_rival):
        self.world, self.name, self.machines, self.has_engine = world, name, machines, has_engine
        self.is_search, self.is_cluster = world.chance(0.35), has_engine or len(machines) > 1
        self.waits_for_nodes_s = world.pick(0, 0, 30) if self.is_cluster else 0
        self.settings = _settings(
            n_jobs=world.pick(None, None, 2),
            jobs_per_device=world.pick(1, 1, 2),
            lock_devices=has_rival or (not has_engine and world.chance(0.1)),
            stagger_s=world.pick(0, 0, 0, 0.2),
            grace_s=world.pick(1, 5),
            on_failure=world.pick("continue", "continue", "continue", "stop"),
        )
        self.configs = [self._draw_config() for _ in range(job_count)]
        self.disk = {}  # the records, by id
        self.finished = set()  # the configs that were ever recorded as done or pruned
        self.workers = defaultdict(list)  # by config
        self.runs = []
        world.after(world.up_to(2), self._launch)

    def _draw_config(self):
        world = self.world
        nodes = world.pick(1, 1, 2, None) if len(self.machines) > 1 else 1
        demand = Demand(
            nproc=world.pick(1, 2, 2) if nodes == 1 else world.pick(1, 1, 1, 2),
            devices_per_rank=world.pick(1, 1, 1, 0),
            nodes=nodes,
            port=5000 if world.chance(0.05) else None,
        )
        if not self.has_engine and world.chance(0.05):
            demand = Demand(nproc=1, nodes=nodes, devices=("0",))
        on_signal = world.pick(None, None, "returns", "returns", "calls os._exit", "trains on")
        script = Script(world.chance(0.5), world.chance(0.4), on_signal, odd_end_rate=world.pick(0, 0.1, 0.4))
        max_restarts, timeout_s = world.pick(0, 0, 1), world.pick(None, None, 2, 10)
        return Config(f"config{next(world.ids)}", demand, max_restarts, timeout_s, script, world.chance(0.3))

    def _launch(self):
        self.runs.append(launcher := Launcher(self, self._on_end))
        for _ in range(self.world.pick(0, 1, 1, 2, 3)):
            self.world.after(self.world.up_to(4), strike, launcher)

    def _on_end(self, launcher):
        """A resume may list the jobs in another order, and with a new one among them."""
        if len(self.runs) < 3 and self.world.chance(1 if launcher.is_killed else 0.15):
            self.configs += [self._draw_config()] if self.world.chance(0.2) else []
            self.world.random.shuffle(self.configs)
            self.world.after(1.5, self._launch)


def run_schedule(seed, is_traced=False):
    """Returns the kinds of trouble that it reached. Raises if a check fails."""
    world = World(seed, is_traced)
    machines = [draw_machine(world, name) for name in world.pick("a", "ab", "ba", "ba", "bca")]
    has_engine, has_rival = world.pick((False, False), (False, False), (False, False), (True, False), (False, True))
    has_full_card = world.chance(0.04)
    machines[0].full_card = "0" if has_full_card else None
    sweeps = [
        Sweep(
            world,
            name,
            world.random.sample(machines, len(machines)),
            job_count=12 if has_full_card else world.pick(1, 2) if has_rival else world.pick(2, 2, 3, 4),
            has_engine=has_engine,
            has_rival=has_rival,
        )
        for name in ("first", "second")[: 1 + has_rival]
    ]
    world.run()
    for sweep in sweeps:
        for launcher in sweep.runs:
            launcher.checks.at_end()
    assert not any(machine.names() for machine in machines), "a device lock is left"
    return world.seen
