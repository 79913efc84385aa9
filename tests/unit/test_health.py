"""Cards and nodes that fail job after job, and innocent ones that look like them. The coordinator is the real one."""

import heapq
import itertools
import math
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.coordinator import events, inputs
from ddp_launcher.coordinator.coordinator import Coordinator
from ddp_launcher.coordinator.grants import Grant, GrantPlacer, Shape
from ddp_launcher.coordinator.job import Job
from ddp_launcher.coordinator.placement import Demand, Part, Place, Placer
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.settings.schema import SweepSettings


class Machines:
    """Runs jobs of 30 s. `fails(job, node, devices, now)` says whether an attempt fails instead, after about 1 s."""

    def __init__(self, cards, fails, *, cores=1, job_s=30, crowded=(), **settings):
        """`cards` has each node's number of them. `crowded` are the cards with another program."""
        self.fails, self.job_s, self.crowded = fails, job_s, crowded
        self.now, self.events, self.starts = 0.0, [], []
        self._inputs, self._agenda, self._order, self._attempts = deque(), [], itertools.count(), {}
        settings = SweepSettings(**settings)
        placer = Placer(settings.n_jobs, settings.jobs_per_device, 1)
        self._coordinator = Coordinator(settings, placer, self._on_event)
        for name, count in cards.items():
            info = m.NodeInfo(name, tuple(map(str, range(count))), cores, 1, name)
            self._inputs.append(inputs.NodeAdded(info, lambda message, name=name: self._on_command(name, message)))

    def at(self, when, *messages):
        heapq.heappush(self._agenda, (when, next(self._order), messages))
        return self

    def run(self, jobs, max_restarts=0, **demand):
        for num in range(jobs):
            spec = m.JobSpec(num, "", b"", f"/{num}", {}, False, "auto", 1, max_restarts)
            self._inputs.append(
                inputs.Submit(Job(spec, [], [], Demand(**{"nproc": 1, "nodes": 1, **demand}), None, ""))
            )
        while True:
            while self._inputs:
                self._coordinator.handle(self._inputs.popleft())
            if self._coordinator.is_idle:
                return self
            timer_at = self.now + (self._coordinator.advance(self.now) or math.inf) + 1e-6
            self.now = min(timer_at, self._agenda[0][0] if self._agenda else math.inf)
            assert self.now < 1e6, "the sweep does not end"
            self._coordinator.advance(self.now)
            while self._agenda and self._agenda[0][0] <= self.now:
                self._inputs += heapq.heappop(self._agenda)[2]

    def _on_event(self, event):
        self.events.append(event)
        if isinstance(event, events.JobStarting):
            self._inputs.append(inputs.StartRecorded(event.attempt_id, m.Stamp("", 0), 0))

    def _on_command(self, node, message):
        def report(after_s, *reports):
            self.at(self.now + after_s, *[inputs.NodeEvent(node, m.FromNode(message.attempt_id, r)) for r in reports])

        match message.command:
            case m.Prepare(job, share):
                self._attempts[message.attempt_id, node] = job.num, share
                report(0, m.Prepared(1, devices=share.devices or ()))
            case m.Start():
                job, share = self._attempts[message.attempt_id, node]
                devices, ranks = share.devices or (), share.ranks
                self.starts.append((job, node, devices))
                if self.fails(job, node, devices, self.now):
                    others = [m.OtherProgram(device, 1, "", 0) for device in devices if device in self.crowded]
                    report(1 + job % 3 / 10, *others, m.Raised(ranks[0], "raised", "", None), m.Ended())
                else:
                    ends = [end for rank in ranks for end in (m.Returned(rank, True), m.Exited(rank, 0, "", False))]
                    report(self.job_s, *ends, m.Ended())
            case m.Stop():
                report(0.5, m.Ended())

    @property
    def failed(self):
        ended = [event for event in self.events if isinstance(event, events.JobEnded)]
        assert len({event.job.num for event in ended}) == len(ended)
        return sorted(event.job.num for event in ended if event.status != "done")

    @property
    def notices(self):
        return [event.text.partition(":")[0] for event in self.events if isinstance(event, events.Notice)]

    def starts_on(self, device):
        return sum(device in devices for _, _, devices in self.starts)


def on_cards(*bad):
    return lambda job, node, devices, now: not set(bad).isdisjoint(devices)


@pytest.mark.parametrize("max_restarts", [0, 1, 5])
@pytest.mark.parametrize("cards, n_jobs", [(8, None), (8, 2), (2, None)])
def test_one_full_card_gets_three_jobs_and_fails_none(cards, n_jobs, max_restarts):
    machine = Machines({"a": cards}, on_cards("1"), n_jobs=n_jobs, job_s=10).run(40, max_restarts)
    assert (machine.failed, machine.starts_on("1"), machine.notices) == ([], 3, ["Setting aside device 1"])


@pytest.mark.parametrize("bad, crowded", [("25", ""), ("0123", ""), ("012345", "012345")])
def test_several_full_cards(bad, crowded):
    machine = Machines({"a": 8}, on_cards(*bad), crowded=crowded, job_s=10).run(40)
    assert machine.failed == [] and sorted(machine.notices) == [f"Setting aside device {card}" for card in bad]


def test_a_job_of_two_cards_takes_its_good_card_along():
    machine = Machines({"a": 8}, on_cards("3")).run(20, nproc=2)
    assert (machine.failed, machine.starts_on("3"), machine.notices) == ([], 3, ["Setting aside devices 2,3"])


@pytest.mark.parametrize("cards", [{"a": 0, "b": 0}, {"a": 1, "b": 1}, {"a": 2, "b": 8}, {"a": 8, "b": 8, "c": 8}])
def test_a_bad_node_is_set_aside_as_a_whole(cards):
    cluster = Machines(cards, lambda job, node, *_: node == "b", cores=4, job_s=10).run(60)
    assert (cluster.failed, cluster.notices) == ([], ["Setting aside node b"])


def test_a_bad_card_does_not_cost_its_node():
    cluster = Machines({"a": 4, "b": 4}, lambda job, node, devices, now: (node, devices) == ("b", ("2",))).run(40)
    assert (cluster.failed, cluster.notices) == ([], ["Setting aside device b"])
    assert any("device b:2: jobs" in event.text for event in cluster.events if isinstance(event, events.Notice))


@pytest.mark.parametrize("cards", [{"a": 1}, {"a": 2}, {"a": 8}, {"a": 0, "b": 0}, {"a": 4, "b": 4}])
@pytest.mark.parametrize("n_jobs", [None, 1, 3])
@pytest.mark.parametrize("max_restarts", [0, 2])
def test_a_bug_that_fails_everywhere_sets_nothing_aside_and_gets_no_further_try(cards, n_jobs, max_restarts):
    machines = Machines(cards, lambda *_: True, n_jobs=n_jobs).run(40, max_restarts)
    assert (len(machines.failed), machines.notices, len(machines.starts)) == (40, [], 40 * (1 + max_restarts))


def test_bad_configs_on_most_cards_set_none_aside_beside_a_good_job():
    machine = Machines({"a": 8}, lambda job, *_: 0 < job < 30).run(40)
    assert (machine.failed, machine.notices, len(machine.starts)) == (list(range(1, 30)), [], 40)


def test_scattered_bad_configs_run_once():
    machine = Machines({"a": 4}, lambda job, *_: job % 5 == 0).run(40)
    assert (machine.failed, machine.notices, len(machine.starts)) == (list(range(0, 40, 5)), [], 40)
    kinds = [type(event) for event in machine.events if isinstance(event, events.JobEvent) and event.job.num == 0]
    assert kinds[-3:] == [events.FailureFound, events.JobHeld, events.JobEnded]


def test_a_card_that_only_got_bad_configs_is_cleared_when_they_fail_elsewhere_too():
    machine = Machines({"a": 2}, lambda job, *_: job in (1, 2, 3)).run(10)
    assert machine.failed == [1, 2, 3] and len(machine.starts) <= 13
    assert machine.notices == ["Setting aside device 1", "Using device 1 again"]


def test_bad_configs_on_other_cards_do_not_cost_a_bad_cards_jobs():
    machine = Machines({"a": 4}, lambda job, node, devices, now: job < 2 or devices == ("3",), job_s=3).run(20)
    assert (machine.failed, machine.notices) == ([0, 1], ["Setting aside device 3"])


def test_a_card_stays_aside_when_a_bad_config_fails_on_the_only_other():
    machine = Machines({"a": 2}, lambda job, node, devices, now: job == 6 or devices == ("1",), job_s=10).run(12)
    assert (machine.failed, machine.starts_on("1"), machine.notices) == ([6], 3, ["Setting aside device 1"])


@pytest.mark.parametrize("jobs, crowded, failed", [(4, "3", []), (5, "", []), (4, "", [3])])
def test_at_the_end_of_the_queue_two_failures_are_enough_or_one_beside_another_program(jobs, crowded, failed):
    assert Machines({"a": 4}, on_cards("3"), crowded=crowded).run(jobs).failed == failed


def test_bad_configs_whose_retries_fail_on_each_others_cards_blame_no_card():
    machine = Machines({"a": 8}, lambda job, node, devices, now: job in (1, 2) or (job, now) == (0, 0))
    machine.run(4, max_restarts=1)
    assert [devices for job, _, devices in machine.starts if job in (1, 2)][:4] == [("1",), ("2",), ("0",), ("1",)]
    assert (machine.failed, machine.notices, len(machine.starts)) == ([1, 2], [], 7)


def test_one_job_at_a_time_moves_on_from_a_card_that_has_failed():
    assert Machines({"a": 4}, on_cards("0"), n_jobs=1).run(6).failed == [0]


def test_a_failure_becomes_final_once_the_cards_next_job_has_run_for_much_longer():
    machine = Machines({"a": 2}, lambda job, *_: job == 1, job_s=10_000)
    machine.at(100, inputs.StopSweep(m.Stop(StopReason.INTERRUPT, 1), "")).run(3)
    assert [e.status for e in machine.events if isinstance(e, events.JobEnded) and e.job.num == 1] == ["failed"]


def test_a_node_whose_other_jobs_run_well_is_not_blamed_for_bad_configs():
    cluster = Machines({"a": 0, "b": 0}, lambda job, *_: 7 <= job < 15, cores=4).run(20)
    assert (cluster.failed, cluster.notices, len(cluster.starts)) == (list(range(7, 15)), [], 20)


def test_a_card_gets_further_tries_at_growing_intervals_and_is_used_once_it_is_free():
    machine = Machines({"a": 2}, lambda job, node, devices, now: devices == ("1",) and now < 2000, job_s=100).run(80)
    assert machine.failed == [] and machine.notices == ["Setting aside device 1", "Trying device 1 again."] * 3
    assert machine.starts_on("1") > 10


def test_jobs_that_cannot_avoid_the_card_just_fail():
    for demand in ({"devices": ("1",)}, {"nproc": 4}):
        machine = Machines({"a": 4}, on_cards("1")).run(5, **demand)
        assert (len(machine.failed), len(machine.starts), machine.notices) == (5, 5, [])


def test_an_excused_failure_gives_the_restart_back():
    tries = Counter()

    def fails(job, node, devices, now):
        tries[job] += devices != ("1",)
        return devices == ("1",) or (job == 1 and tries[job] == 1)

    assert Machines({"a": 4}, fails).run(12, max_restarts=1).failed == []


def test_on_failure_stop_holds_no_job_and_starts_no_further_one():
    machine = Machines({"a": 4}, on_cards("1"), on_failure="stop").run(12)
    assert len(machine.starts) == 4 and not any(isinstance(event, events.JobHeld) for event in machine.events)


@pytest.mark.parametrize("reason, status", [(StopReason.INTERRUPT, "interrupted"), (StopReason.CANCEL, "cancelled")])
def test_a_held_job_is_unfinished_if_the_sweep_is_stopped(reason, status):
    machine = Machines({"a": 2}, lambda job, *_: job == 1).at(5, inputs.StopSweep(m.Stop(reason, 1), "")).run(4)
    assert [e.status for e in machine.events if isinstance(e, events.JobEnded) and e.job.num == 1] == [status]


def test_jobs_that_run_again_keep_a_searchs_own_limit():
    machine = Machines({"a": 8}, on_cards("1"), n_jobs=2)
    spec = m.JobSpec(0, "", b"", "", {}, False, "auto", 1, 0)
    machine.at(0, inputs.ExpectBatch(Job(spec, [], [], Demand(1), None, ""), 4, at_once=2)).at(3, inputs.Resize(8))
    machine.at(3, inputs.ExpectBatch(Job(spec, [], [], Demand(1), None, ""), 4, at_once=2)).run(4)
    steps = {events.JobStarting: 1, events.FailureFound: -1, events.JobEnded: -1}
    assert machine.failed == [] and max(itertools.accumulate(steps.get(type(e), 0) for e in machine.events)) == 2


@given(
    cards=st.dictionaries(st.sampled_from("abc"), st.integers(0, 4), min_size=1),
    bad_places=st.sets(st.tuples(st.sampled_from("abc"), st.sampled_from([None, "0", "1"])), max_size=2),
    bad_jobs=st.sets(st.integers(0, 19)),
    max_restarts=st.integers(0, 1),
    jobs_per_device=st.integers(1, 2),
)
def test_any_sweep_ends_and_a_job_fails_only_by_a_failure_of_its_last_attempt(
    cards, bad_places, bad_jobs, max_restarts, jobs_per_device
):
    def fails(job, node, devices, now=0):
        return job in bad_jobs or any((node, device) in bad_places for device in (None, *devices))

    machines = Machines(cards, fails, cores=2, jobs_per_device=jobs_per_device).run(20, max_restarts)
    last = {start[0]: start for start in machines.starts}
    assert machines.failed == sorted(job for job in range(20) if fails(*last[job]))
    assert max(Counter(job for job, *_ in machines.starts).values()) <= 11 + max_restarts


def test_an_engines_grant_of_a_bad_card_is_kept_unused_so_that_the_engine_grants_another():
    placer, shape = GrantPlacer(None, 1, 1, lambda demand: Shape(1, 1, 1)), Shape(1, 1, 1)
    placer.add_node(m.NodeInfo("a", (), 1, 1, "a"))
    placer.add_grant(Grant(shape, (Part("a", 1, ("3",)),)))
    placer.set_aside = frozenset({Place("a", "3")})
    placer.add("job", Demand(1))
    assert (placer.take(), placer.missing([]), placer.take_spare(0), placer.take_spare(100)) == (
        None,
        {shape: 1},
        [],
        [],
    )
    placer.set_aside = frozenset()
    assert placer.take()
