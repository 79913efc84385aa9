"""The coordinator through thousands of jobs. The fake nodes themselves check leases, limits and shared folders."""

import itertools
from collections import Counter

import pytest

from ddp_launcher.coordinator.events import JobEnded, JobQueued, JobRetrying, JobStarting
from simulation import World

SEEDS, JOBS = 25, 240


@pytest.fixture(scope="module")
def worlds():
    return [World(seed, JOBS).run(most_s=100 * JOBS) for seed in range(SEEDS)]


def check_job(world, num):
    first, *between, ended = world.events[num]
    assert isinstance(first, JobQueued)
    assert isinstance(ended, JobEnded)
    assert not any(isinstance(event, JobEnded) for event in between)
    assert ended.starts == sum(isinstance(event, JobStarting) for event in between)
    retries = [event for event in between if isinstance(event, JobRetrying)]
    assert sum(not event.failure.node_lost for event in retries) <= ended.job.spec.max_restarts
    if ended.result:
        assert (ended.result.value.text, ended.result.stopped, ended.failure) == (str(num), False, None)
    # What a rank 0 told the callbacks is beyond the coordinator's knowledge, or recall, once its node is gone.
    lost_a_node = any(event.failure and event.failure.node_lost for event in [*retries, ended])
    if not (lost_a_node or num in world.disturbed or any(task.node not in world.nodes for task in world.tasks[num])):
        assert world.heard[num] == [ended.result is not None] * ended.callbacks_ran


def test_every_job_ends_exactly_once_and_every_sweep_ends(worlds):
    seen = Counter()
    for seed, world in enumerate(worlds):
        print("seed", seed)
        assert world.coordinator.is_idle
        for num in range(JOBS):
            check_job(world, num)
            ended = world.events[num][-1]
            seen["done" if ended.result else "failed" if ended.failure else "cancelled"] += 1
            seen["cancelled while running"] += bool(ended.starts and not (ended.result or ended.failure))
        assert all(b - a >= world.settings.stagger_s for a, b in itertools.pairwise(world.start_times))
        seen += world.seen
    # The seeds reach each kind of trouble.
    kinds = ["failed", "cancelled", "cancelled while running", "JobRetrying", "timed out", "given up"]
    kinds += ["cut", "stalled", "evicted", "lost Ended", "lost Exited", "lost Returned"]
    assert [kind for kind in kinds if not seen[kind]] == []
    assert seen["done"] > 2000
