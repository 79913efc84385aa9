"""Several launchers on this machine, as pods would be. tests/clusters has real engines on two hosts."""

import signal
import sys

from harness import free_ports

ALL_REDUCE = """
    dist.init_process_group("gloo")
    total = torch.tensor(RANK + 1)
    dist.all_reduce(total)
    note(seen=[total.item(), os.environ["GROUP_RANK"], os.environ["X"], int(os.environ["MASTER_PORT"])])
    touch(f"{JOB}-{RANK}"); wait_for(*(f"{JOB}-{rank}" for rank in range(4)))
    assert (JOB, RANK) != (1, 3), "failed on the follower"
"""


def pods(app, count, *overrides, **launcher_settings):
    env = {"PET_NNODES": str(count), "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(free_ports(4))}
    return [
        app.start(*overrides, env={**env, "PET_NODE_RANK": str(rank)}, **launcher_settings) for rank in range(count)
    ]


def test_two_launchers_run_one_sweep(app):
    app.env.update(PET_NPROC_PER_NODE="2", PET_TEE="3", PET_RDZV_CONF="join_timout=5,timeout=100")
    base = free_ports(4)
    leader, follower = pods(app.write(ALL_REDUCE, torch=True), 2, "+x=a,b", "+hydra.job.env_set.X=${x}")
    output = leader.wait(1).output
    follower.wait(1)
    assert app.facts("seen") == [[10, node, x, base + job] for job, x in enumerate("ab") for node in "0011"]
    assert "nnodes: 2 (from PET_NNODES)" in output
    assert "Ignoring PET_TEE, join_timout in rdzv_conf:" in output
    assert 'assert (JOB, RANK) != (1, 3), "failed on the follower"' in output
    saved = "".join(path.read_text() for path in app.sweep_dir.rglob("*") if path.is_file())
    assert app.env["DDP_LAUNCHER_KEY"] not in output + follower.output + saved


def test_a_follower_that_is_evicted_hands_its_job_back(app):
    app.write("note(node=os.environ['PET_NODE_RANK']); ATTEMPT or wait_for('go'); return JOB")
    leader, follower = pods(app, 2, "+x=1,2", nodes_per_job=1, n_jobs=2)
    app.wait_for_notes(2)
    follower.process.send_signal(signal.SIGTERM)
    follower.wait(143)
    app.touch("go")
    assert "#1 got SIGTERM" in leader.wait().output
    assert [(record["value"], record["attempts"]) for record in app.records()] == [(0, 1), (1, 2)]


def test_a_follower_with_an_empty_pool_hides_its_devices(app):
    app.write("note(devices=os.environ.get('CUDA_VISIBLE_DEVICES'))")
    env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": str(free_ports(4))}
    leader = app.start(env={**env, "PET_NODE_RANK": "0"})
    app.start(env={**env, "PET_NODE_RANK": "1", "CUDA_VISIBLE_DEVICES": "0,1"}, devices="[]").wait()
    leader.wait()
    assert app.facts("devices") == ["", ""]


INIT = """
    import ddp_launcher
    for _ in range(2):
        ranks = ddp_launcher.init()
        assert ddp_launcher.init() == ranks
        total = torch.tensor(ranks.rank + 1)
        dist.all_reduce(total)
        dist.destroy_process_group()
    note(seen=[*ranks, total.item(), os.environ["WORLD_SIZE"]])
"""


def test_init_in_a_plain_process_and_in_our_ranks(app):
    app.write(INIT, torch=True).spawn([sys.executable, app.script]).wait()
    app.run(nproc_per_node=2)
    assert app.facts("seen") == [[0, 0, 1, 1, "1"], [0, 0, 2, 3, "2"], [1, 1, 2, 3, "2"]]
