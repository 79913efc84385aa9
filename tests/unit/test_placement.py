import dataclasses
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.coordinator.placement import Demand, Placer
from ddp_launcher.protocol.node import NodeInfo


def node(devices=0, cores=8, tasks=1):
    return NodeInfo("node", tuple(f"d{i}" for i in range(devices)), cores, tasks, "address")


def placer(*nodes, n_jobs=None, jobs_per_device=1, demands=()):
    placer = Placer(n_jobs, jobs_per_device, len(nodes))
    for name, node in enumerate(nodes):
        placer.add_node(dataclasses.replace(node, name=name))
    for ticket, demand in enumerate(demands):
        placer.add(ticket, demand)
    return placer


def take_all(placer):
    return dict(iter(placer.take, None))


nodes = st.lists(st.builds(node, st.integers(0, 8), st.integers(1, 8), st.integers(1, 2)), min_size=1, max_size=3)
demands = st.builds(
    Demand,
    nproc=st.sampled_from([None, 1, 2, 3, 4, "auto", "gpu", "cpu"]),
    devices_per_rank=st.integers(0, 2),
    nodes=st.sampled_from([None, 1, 2]),
    devices=st.sampled_from([None, None, None, (), ("d0",), ("d1", "elsewhere")]),
    port=st.sampled_from([None, None, 5000]),
)


@given(nodes, st.lists(demands, max_size=30), st.none() | st.integers(1, 6), st.integers(1, 3), st.randoms())
def test_nothing_is_over_leased_every_job_runs_and_all_is_released(nodes, demands, n_jobs, jobs_per_device, random):
    pool = placer(*nodes, n_jobs=n_jobs, jobs_per_device=jobs_per_device)
    demands = list(filter(pool.can_ever_run, demands))
    leases = []
    # The second round decides as the first did only if the first has given everything back.
    ends = [random.random() for _ in demands]
    for _ in range(2):
        for ticket, demand in enumerate(demands):
            pool.add(ticket, demand)
        running, started = {}, {}
        while running or len(started) < len(demands):
            taken = take_all(pool)
            assert not taken.keys() & started.keys()
            running |= taken
            started |= taken
            assert 1 <= len(running) <= (n_jobs or len(demands))
            load = Counter((part.node, d) for lease in running.values() for part in lease for d in part.devices)
            assert max(load.values(), default=0) <= jobs_per_device
            assert sum(demands[ticket].port is not None for ticket in running) <= 1
            first_to_end = min(running, key=ends.__getitem__)
            del running[first_to_end]
            pool.release(first_to_end)
        assert sorted(started) == list(range(len(demands)))
        leases.append(started)
    assert leases[0] == leases[1]
    for ticket, lease in leases[0].items():
        demand = demands[ticket]
        assert len({part.node for part in lease}) == (demand.nodes or len(nodes))
        for part in lease:
            if demand.devices is not None:
                assert part.devices == demand.devices
            elif nodes[part.node].devices:
                assert len(set(part.devices) & set(nodes[part.node].devices)) == part.ranks * demand.devices_per_rank


def test_small_jobs_fill_gaps():
    assert list(take_all(placer(node(4), demands=[Demand(2), Demand(4), Demand(1), Demand(1)]))) == [0, 2, 3]


def test_a_large_job_is_not_starved():
    pool = placer(node(4), demands=[Demand(1), Demand(4), *[Demand(1)] * 100])
    running, started = [], []
    while 1 not in started:
        taken = list(take_all(pool))
        started += taken
        running += taken
        pool.release(running.pop(0))
    assert started.index(1) <= 5


def test_shared_devices_are_loaded_evenly():
    leases = take_all(placer(node(3), jobs_per_device=2, demands=[Demand(1)] * 7))
    assert [lease[0].devices[0] for lease in leases.values()] == ["d0", "d1", "d2"] * 2


def test_without_devices_auto_fills_the_cores():
    assert len(take_all(placer(node(cores=8), demands=[Demand(2)] * 9))) == 4
    assert len(take_all(placer(node(cores=2), demands=[Demand(4)] * 9))) == 1
    assert len(take_all(placer(node(cores=2), n_jobs=5, demands=[Demand(4)] * 9))) == 5


def test_words_for_nproc():
    gpus, none = node(4, cores=16), node(0, cores=16)
    assert [Demand(word).ranks_on(gpus) for word in ("auto", "gpu", "cpu")] == [4, 4, 16]
    assert [Demand(word).ranks_on(none) for word in ("auto", "gpu", "cpu")] == [16, 0, 16]
    assert Demand("auto", devices_per_rank=2).ranks_on(gpus) == 2
    assert Demand("auto", devices_per_rank=0).ranks_on(gpus) == 16


def test_threads_are_a_fair_share():
    cpu, gpu = node(cores=32), node(4, cores=32)
    assert [placer(cpu).threads(Demand(2), cpu, jobs) for jobs in (1, 4, 100)] == [16, 4, 1]
    assert [placer(gpu).threads(Demand(ranks), gpu, 100) for ranks in (1, 2, 4)] == [8, 8, 8]


def test_small_jobs_spread_over_nodes_and_outlive_one():
    pool = placer(node(), node(), n_jobs=2, demands=[Demand(nodes=1), Demand(nodes=1), Demand(), Demand(nodes=1)])
    assert [lease[0].node for lease in take_all(pool).values()] == [0, 1]
    assert pool.remove_node(1) == [2]
    pool.release(1)
    assert [lease[0].node for lease in take_all(pool).values()] == [0]


def test_a_job_on_all_nodes_does_not_wait_for_a_late_node_that_is_too_small():
    pool = placer(node(4), node(4), demands=[Demand(4)])
    pool.add_node(node(2))
    assert [part.node for part in take_all(pool)[0]] == [0, 1]
