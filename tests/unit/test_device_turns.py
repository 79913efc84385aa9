"""Several sweeps' turns at one machine's GPUs, with a set for the namespace and a number for the clock."""

import random
import uuid

import pytest

from ddp_launcher.node.device_locks import AbstractSockets
from ddp_launcher.node.device_turns import DeviceTurns, Obstacle, Process, Request


class Names(set):
    def hold(self, name):
        is_free = name not in self
        self.add(name)
        return is_free

    release = set.remove

    def names(self):
        return list(self)


def sweeps(count, namespace=None, jobs_per_device=1, busy=()):
    namespace = Names() if namespace is None else namespace
    return [DeviceTurns(namespace, Process(pid, 0), jobs_per_device, lambda _: set(busy)) for pid in range(count)]


def request(planned, pool="0123", job=None):
    return Request(job or uuid.uuid4().hex, planned, {name: f"GPU-{name}" for name in pool})


def take(sweep, planned, pool="0123", now_s=0, job=None):
    wanted = request(planned, pool, job)
    sweep.try_to_take(wanted, now_s)
    return wanted


def test_a_job_takes_other_devices_than_the_planned_ones_but_never_a_part_of_what_it_needs():
    first, second = sweeps(2)
    assert take(first, "01").taken == ("0", "1")
    assert take(second, "0").taken == ("2",)
    large = take(second, "13")
    assert large.taken == ()
    assert large.obstacles == dict.fromkeys("01", Obstacle(Process(0, 0), is_waiting=False))
    second.release(large)
    assert take(first, "2").taken == ("3",)


def test_a_device_that_another_program_uses_comes_last():
    (sweep,) = sweeps(1, busy="0")
    assert [take(sweep, planned, "01").taken for planned in "01"] == [("1",), ("0",)]


@pytest.mark.parametrize("jobs_per_device", [1, 2])
def test_a_sweep_that_waits_goes_before_the_holders_next_job(jobs_per_device):
    busy, other = sweeps(2, jobs_per_device=jobs_per_device)
    running, waiting, later = take(busy, "0", "0", 1), take(other, "0", "0", 2), take(busy, "0", "0", 3)
    busy.release(running)
    assert not busy.try_to_take(later, 4)
    assert later.obstacles == {"0": Obstacle(Process(1, 0), is_waiting=True)}
    assert other.try_to_take(waiting, 4)


def test_a_waiting_sweep_that_is_suspended_keeps_no_device_idle_and_keeps_its_place():
    busy, suspended = sweeps(2)
    running, large, small = take(busy, "0", "01", 1), take(suspended, "01", "01", 2), take(busy, "1", "01", 3)
    assert not small.taken and busy.try_to_take(small, 20)
    busy.release(running)
    assert not suspended.try_to_take(large, 30)
    assert not take(busy, "0", "01", 31).taken


def test_a_job_with_two_nodes_on_one_machine_does_not_give_way_to_a_job_that_waits_for_it():
    first_node, second_node, other = sweeps(3)
    assert take(first_node, "0", "0", 1, job="spanning").taken
    assert not take(other, "01", "01", 2).taken
    assert take(second_node, "1", "1", 3, job="spanning").taken


class Job:
    """It locks its machines in order, runs, and gives all back. Each step is one tick of the clock."""

    def __init__(self, nodes, size, ticks):
        name = uuid.uuid4().hex
        self.parts = [(turns, request("0123"[:size], job=name)) for turns in nodes]
        self.ticks, self.started_at = ticks, None

    def step(self, now):
        if all(wanted.taken or turns.try_to_take(wanted, now) for turns, wanted in self.parts):
            self.started_at = self.started_at or now
            self.ticks -= 1
            if not self.ticks:
                for turns, wanted in self.parts:
                    turns.release(wanted)


def run(queues, chance):
    """Each queue is a sweep: its first tick, how many jobs it runs at once, and its jobs."""
    for now in range(1, 1000):
        active = [job for first, slots, jobs in queues if now >= first for job in [j for j in jobs if j.ticks][:slots]]
        for job in chance.sample(active, len(active)):
            job.step(now)
        if not any(job.ticks for _, _, jobs in queues for job in jobs):
            return
    pytest.fail("The sweeps wait for each other")


@pytest.mark.parametrize("small_on, large_on", [("a", "a"), ("ab", "ab"), ("ab", "b"), ("b", "ab")])
def test_a_large_job_waits_only_for_the_small_jobs_that_came_before_it(small_on, large_on):
    chance, machines = random.Random(0), {name: sweeps(2) for name in "ab"}
    small = [Job([machines[name][0] for name in small_on], 1, chance.randint(2, 9)) for _ in range(40)]
    large = Job([machines[name][1] for name in large_on], 4, 3)
    run([(1, 4, small), (5, 1, [large])], chance)
    assert large.started_at <= 5 + 9 + 2


@pytest.mark.parametrize("seed", range(5))
def test_sweeps_of_large_jobs_on_several_machines_all_end_and_leave_nothing(seed):
    chance, namespaces = random.Random(seed), [Names() for _ in range(3)]
    queues = []
    for nodes in zip(*(sweeps(3, names) for names in namespaces), strict=True):
        spans = [[node for node in nodes if chance.random() < 0.7] for _ in range(8)]
        queues.append((1, 2, [Job(span, chance.randint(2, 4), chance.randint(1, 3)) for span in spans]))
    run(queues, chance)
    assert not any(namespaces)


def test_a_socket_name_has_one_holder_and_all_can_see_it():
    first, second, name = AbstractSockets(), AbstractSockets(), f"test/{uuid.uuid4().hex}"
    assert first.hold(name) and not second.hold(name)
    assert name in second.names()
    first.release(name)
    assert name not in second.names() and second.hold(name)
    second.release(name)
