"""Placement in what an engine grants. tests/clusters has the real Ray."""

from ddp_launcher.coordinator.grants import Grant, GrantPlacer, Shape
from ddp_launcher.coordinator.placement import Demand, Part
from ddp_launcher.protocol.node import NodeInfo

SMALL, LARGE = Shape(1, 1, 1), Shape(1, 8, 8)


def placer_with(nprocs, n_jobs=None, jobs_per_device=1):
    placer = GrantPlacer(n_jobs, jobs_per_device, 1, lambda demand: Shape(1, demand.nproc, demand.nproc))
    placer.add_node(NodeInfo("a", (), 8, 1, ""))
    for job, nproc in enumerate(nprocs):
        placer.add(job, Demand(nproc))
    return placer


def grant(placer):
    placer.add_grant(granted := Grant(SMALL, (Part("a", 1, ("3",)),)))
    return granted


def started(placer):
    return [job for job, _ in iter(placer.take, None)]


def test_a_job_that_waits_for_the_engine_holds_up_no_other_and_a_grant_goes_back_when_idle():
    placer = placer_with([8, *[1] * 20], n_jobs=2)
    assert placer.missing([]) == {LARGE: 1, SMALL: 2} and not started(placer)
    granted = grant(placer)
    for job in range(1, 21):
        assert started(placer) == [job] and not placer.take_spare(now=10 * job)
        placer.release(job)
    assert [placer.take_spare(now) for now in (300, 301, 303)] == [[], [], [granted]]
    assert placer.missing([]) == {LARGE: 1}


def test_after_a_resize_jobs_gather_in_few_grants_so_that_the_others_go_back():
    placer = placer_with([1] * 9, n_jobs=4, jobs_per_device=2)
    _, second = grant(placer), grant(placer)
    assert started(placer) == [0, 1, 2, 3]
    placer.resize(2)
    for job in range(4):
        placer.release(job)
    assert started(placer) == [4, 5] and not placer.missing([])
    assert [placer.take_spare(now) for now in (0, 3)] == [[], [second]]


def test_jobs_share_a_grant_and_keep_it_until_they_have_ended_on_a_lost_node():
    placer = placer_with([1] * 5, jobs_per_device=2)
    assert placer.missing([]) == {SMALL: 3}
    granted = grant(placer)
    assert started(placer) == [0, 1] and placer.missing([]) == {SMALL: 2}
    assert not placer.remove_node("a")
    placer.release(0)
    assert not started(placer) and not placer.take_spare(now=1)
    placer.release(1)
    assert placer.take_spare(now=1) == [granted]
