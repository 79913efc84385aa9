"""Single decisions of the coordinator. test_simulation.py has whole sweeps."""

from dataclasses import replace

import pytest

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.grants import GrantPlacer, Shape
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.system.shortening import JobLabels


def job(num, nodes=1):
    return Job(m.JobSpec(num, "", b"", f"/{num}", {}, False, "auto", 1, 0), [], [], Demand(1, nodes=nodes), None, "")


class Bench:
    """A coordinator with two nodes, a and b, of one device each."""

    def __init__(self, placer=None, **settings):
        self.events, self.commands = [], []
        self.coordinator = Coordinator(SweepSettings(**settings), placer or Placer(None, 1, 1), self.events.append)
        for name in "ab":
            self.post(inputs.NodeAdded(m.NodeInfo(name, ("0",), 1, 1, name), self.commands.append))

    def post(self, *messages):
        for message in messages:
            self.coordinator.handle(message)

    def report(self, node, attempt_id, *reports):
        self.post(*[inputs.NodeEvent(node, m.FromNode(attempt_id, report)) for report in reports])

    def start(self, node, attempt_id):
        self.report(node, attempt_id, m.Prepared(1))
        self.post(inputs.StartRecorded(attempt_id, m.Stamp("", 0), 0))

    def count(self, kind):
        return sum(isinstance(message.command, kind) for message in self.commands)

    @property
    def statuses(self):
        return {event.job.num: event.status for event in self.events if isinstance(event, events.JobEnded)}


def test_a_job_that_no_longer_fits_halts_the_sweep_like_any_failure():
    bench = Bench(on_failure="stop")
    bench.post(inputs.Submit(job(0)), inputs.Submit(job(1, nodes=2)), inputs.NodeLost("b", "has gone"))
    bench.post(inputs.Submit(job(2)))
    assert bench.statuses == {1: JobStatus.FAILED, 2: JobStatus.WAITING}


@pytest.mark.parametrize("before, starts_at_once", [("waiting", 1), ("interrupted", 0), ("failed", 0)])
def test_a_resumed_job_waits_for_ranks_that_an_earlier_run_may_have_left(before, starts_at_once):
    bench = Bench()
    bench.post(inputs.Submit(job(0), JobStatus(before)))
    bench.start("a", 0)
    assert bench.count(m.Start) == starts_at_once
    bench.coordinator.advance(10)
    assert bench.count(m.Start) == 1


def test_the_job_of_a_node_that_shuts_down_runs_elsewhere_without_a_restart():
    bench = Bench()
    bench.post(inputs.Submit(job(0)))
    bench.start("a", 0)
    bench.report("a", 0, m.Signalled(0, 15), m.Exited(0, -15, "", True), m.Ended("got SIGTERM", node_lost=True))
    assert (bench.statuses, bench.count(m.Prepare)) == ({}, 2)


@pytest.mark.parametrize("has_started", [True, False])
def test_a_job_that_may_have_brought_its_node_down_is_not_retried_for_free(has_started):
    bench = Bench()
    bench.post(inputs.Submit(job(0)))
    if has_started:
        bench.start("a", 0)
    bench.post(inputs.NodeLost("a", "ran out of memory", are_jobs_at_fault=True))
    if has_started:
        assert (bench.statuses, bench.events[-1].failure.summary) == ({0: "failed"}, "node a ran out of memory")
    else:
        assert (bench.statuses, bench.count(m.Prepare)) == ({}, 2)


@pytest.mark.parametrize("n_jobs, missing", [(None, 4), (2, 2)])
def test_an_engine_is_asked_for_all_the_trials_that_a_search_would_start(n_jobs, missing):
    shape = Shape(1, 1, 1)
    bench = Bench(GrantPlacer(n_jobs, 1, 1, lambda demand: shape))
    bench.post(inputs.Submit(job(0)), inputs.RequestSlot(job(0).demand, count=3), inputs.ReviewGrants([]))
    assert bench.events[-1].missing == {shape: missing}


def test_a_long_title_keeps_the_overrides_that_tell_the_jobs_apart():
    shared = [f"data.path{n}=/{'long/' * 10}" for n in range(2)]
    long = replace(job(3), overrides=[shared[0], "lr=0.1", shared[1]], labels=JobLabels([], shared))
    assert long.title == "Job 3 (lr=0.1)"
    assert replace(long, overrides=[shared[0], "lr=0.1"]).title == f"Job 3 ({shared[0]} lr=0.1)"
