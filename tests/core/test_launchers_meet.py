"""Several launchers on this machine, as pods would be. tests/clusters has real engines on two hosts."""

import re
import signal
import sys

import psutil
import pytest

from harness import free_ports, wait_until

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
    envs = [{**env, "PET_NODE_RANK": str(rank), "POD": str(rank)} for rank in range(count)]
    return [app.start(*overrides, env=each, **launcher_settings) for each in envs]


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
    saved = "".join(path.read_text(errors="replace") for path in app.sweep_dir.rglob("*") if path.is_file())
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


def test_a_node_that_fails_job_after_job_is_set_aside(app):
    task = """
        if os.environ["POD"] == "1":
            wait_for("running")
            touch(f"failure{len(list(HERE.glob('failure*')))}")
            raise FileNotFoundError("/datasets is not mounted here")
        touch("running"); wait_for("failure2")
        return JOB
    """
    leader, follower = pods(app.write(task), 2, "+x=range(8)", nodes_per_job=1, n_jobs=2)
    assert re.search(r"Setting aside node \S+#1: .*: 1,2,3\.", leader.wait().output) and follower.wait()
    assert [(record["value"], record["attempts"]) for record in app.records()] == [
        (n, 1 + (0 < n < 4)) for n in range(8)
    ]


QUICK = "keep_alive_interval=0.5,keep_alive_max_attempt=4"


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_nodes_that_come_late_or_come_back_take_waiting_jobs(app, rendezvous):
    app.write("note(pod=os.environ['POD']); wait_for('go')")
    port = free_ports(4)
    app.env.update(PET_NNODES="1:2", PET_RDZV_BACKEND=rendezvous, PET_RDZV_ENDPOINT=f"localhost:{port}")
    app.env["PET_RDZV_CONF"] = f"last_call_timeout=0,{QUICK}"

    def pod(name, rank, x="+x=1,2"):
        return app.start(x, env={"POD": name, "PET_NODE_RANK": str(rank)}, nodes_per_job=1, nproc_per_node="cpu")

    leader = pod("leader", 0)
    ranks = len(wait_until(app.notes)) and wait_until(lambda: app.records()[0]["world_size"])
    servers = [each.laddr for each in psutil.Process(leader.process.pid).net_connections() if each.status == "LISTEN"]
    assert [server.ip for server in servers] == ["127.0.0.1"] * 2  # the rendezvous, and the leader's own
    assert "different commands" in pod("other", 1, "+x=3").wait(1).output
    late = pod("late", 1)
    app.wait_for_notes(2 * ranks)
    assert "has 2 nodes already" in pod("surplus", 1).wait(1).output
    late.process.kill()
    back = pod("back", 1)
    app.wait_for_notes(3 * ranks)
    app.touch("go")
    leader.wait(), back.wait()
    assert app.facts("pod")[::ranks] == ["leader", "late", "back"]
    assert [record["attempts"] for record in app.records()] == [1, 2]


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_job_that_has_too_few_nodes_left_waits_a_while_for_one(app, comes_back):
    app.write("note(); ATTEMPT or wait_for('never')")
    app.env.update(PET_NNODES="2:3", PET_MASTER_ADDR="localhost", PET_MASTER_PORT=str(free_ports(4)))
    app.env["PET_RDZV_CONF"] = f"last_call_timeout=0,join_timeout={100 if comes_back else 10},{QUICK}"
    leader, follower = (app.start(env={"PET_NODE_RANK": rank}) for rank in "01")
    app.wait_for_notes(2)
    follower.process.kill()
    leader.wait_for_output("for some to join")
    if comes_back:
        app.start(env={"PET_NODE_RANK": "1"}).wait()
    leader.wait(int(not comes_back))
    assert app.statuses() == ["done" if comes_back else "failed"]


def test_a_follower_whose_leader_was_suspended_for_too_long_exits_with_1(app):
    app.env["PET_RDZV_CONF"] = QUICK
    leader, follower = pods(app.write("note(); wait_for('never')"), 2)
    app.wait_for_notes(2)
    leader.process.send_signal(signal.SIGSTOP)
    assert "The leader has not been heard" in follower.wait(1).output
    leader.process.send_signal(signal.SIGCONT)
    leader.wait(1)


def test_a_retry_never_shares_its_folder_with_an_attempt_on_a_lost_node(app):
    app.env["PET_RDZV_CONF"] = QUICK
    app.write(
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note()
        while JOB == 1 and ATTEMPT == 0:
            note(); time.sleep(0.05)
        JOB or wait_for("go")
        """
    )
    leader, follower = pods(app, 2, "+x=1,2", nodes_per_job=1, n_jobs=2)
    app.wait_for_notes(3)
    follower.process.send_signal(signal.SIGSTOP)  # its ranks go on
    app.touch("go")
    leader.wait()
    *first_attempt, retry = (note for note in app.notes() if note["job"] == 1)
    assert retry["attempt"] == 1
    assert first_attempt[-1]["time"] < retry["time"]
    follower.process.send_signal(signal.SIGCONT)
    follower.wait(1)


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
