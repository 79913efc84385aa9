"""Nodes that are missing, differ, fail or vanish."""

import signal
import time

import pytest

QUICK = "keep_alive_interval=1,keep_alive_max_attempt=5"
WAITS = "import socket; note(host=socket.gethostname()); ATTEMPT or wait_for('go'); return JOB"


@pytest.fixture
def pod(app, cluster):
    def start(rank, *overrides, env=None, node=None, **launcher_settings):
        pet = {"PET_NNODES": "2", "PET_NODE_RANK": str(rank), "PET_MASTER_ADDR": "node1", "PET_RDZV_CONF": QUICK}
        command = app.command(*overrides, **launcher_settings)
        return app.spawn([*cluster.on(node or f"node{rank + 1}"), *command], pet | (env or {}))

    return start


@pytest.fixture
def cut_link(cluster):
    yield lambda: cluster.call("hosts", "exec", "node2", "ip", "link", "set", "eth0", "down")
    cluster.call("hosts", "exec", "node2", "ip", "link", "set", "eth0", "up")


def test_a_missing_node(app, pod):
    app.write("note()")
    env = {"PET_NNODES": "3", "PET_RDZV_CONF": "join_timeout=20"}
    for run in [pod(0, env=env), pod(1, env=env)]:
        output = run.wait(1).output
        assert "Only 2 of 3 launchers came to node1:29500 within 20 s: node1 (node 0), node2 (node 1)" in output
        assert "Missing ranks: 2" in output


def test_a_missing_leader(app, pod):
    app.write("note()")
    output = pod(1, env={"PET_RDZV_CONF": "join_timeout=1"}).wait(1).output
    assert "Gave up on meeting at node1:29500 after 1 s" in output


@pytest.mark.parametrize("backend, endpoint", [("c10d", "node1"), ("etcd-v2", "node1:2379")])
def test_a_range_starts_with_the_nodes_that_came_and_takes_a_late_one(app, pod, etcd, backend, endpoint):
    app.write(WAITS)
    env = {"PET_NNODES": "1:3", "PET_RDZV_BACKEND": backend, "PET_RDZV_ENDPOINT": endpoint}
    env["PET_RDZV_CONF"] = "last_call_timeout=0.1"
    leader = pod(0, env=env)
    app.wait_for_notes(1)
    late = pod(1, env=env)
    leader.wait_for_output("Node node2 has joined the sweep")
    app.touch("go")
    late.wait()
    assert "Starting with the 1 of up to 3 nodes that came: node1" in leader.wait().output


def test_a_pod_that_restarts_while_they_gather(app, pod):
    app.write("note()")
    env = {"PET_NNODES": "3"}
    leader, doomed = pod(0, env=env), pod(1, env=env)
    doomed.wait_for_output("has joined")
    doomed.process.kill()
    for run in [pod(1, env=env), pod(2, env=env, node="node2"), leader]:
        run.wait()
    assert app.facts("rank") == [0, 1, 2]


def test_a_leader_whose_name_resolves_to_loopback(app, cluster, pod):
    app.write("dist.barrier()", torch=True)
    hosts = app.file("hosts", "127.0.0.1 localhost\n127.0.1.1 node1\n")
    with_hosts = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    env = {"PET_NNODES": "2", "PET_MASTER_ADDR": "node1"}
    leader = app.spawn([*cluster.on("node1"), *with_hosts, *app.command(init_process_group=True)], env)
    pod(1, init_process_group=True).wait()
    leader.wait()


def test_a_suspended_sweep_goes_on(app, pod):
    app.write(WAITS)
    runs = [pod(0), pod(1)]
    app.wait_for_notes(2)
    for signum, pause_s in ((signal.SIGSTOP, 7), (signal.SIGCONT, 2)):  # longer than the nodes may be silent
        for run in runs:
            run.process.send_signal(signum)
        time.sleep(pause_s)
    app.touch("go")
    for run in runs:
        run.wait()


def test_two_nodes_with_one_rank_are_refused(app, pod):
    app.write("note()")
    for run in [pod(rank, env={"PET_NNODES": "3"}) for rank in (0, 1, 1)]:
        assert "node2 and node2 both have node_rank=1" in run.wait(1).output


def test_different_commands_are_refused(app, pod):
    app.write("note()")
    for run in [pod(0, "+lr=0.1"), pod(1, "+lr=0.2")]:
        assert all(words in run.wait(1).output for words in ("different commands", "+lr=0.1", "+lr=0.2"))
    assert not app.notes()


def test_a_launcher_with_the_wrong_key_is_told_so(app, pod):
    app.write("note()")
    leader = pod(0, env={"DDP_LAUNCHER_KEY": "right-key"})
    refused = pod(1, env={"DDP_LAUNCHER_KEY": "wrong-key"}).wait(1)
    pod(1, env={"DDP_LAUNCHER_KEY": "right-key"}).wait()
    assert "has another key" in refused.output
    assert "Turned away a launcher with another key" in leader.wait().output
    assert "-key" not in leader.output + refused.output


def test_failures_restarts_limits_and_resume_across_nodes(app, pod):
    app.write(
        """
        note()
        if RANK == 1 and not (HERE / "mended").exists():
            if JOB == 1: raise ValueError("over there")
            if JOB == 2: time.sleep(3000)
        return b"x" * 10_000_000
        """,
        config="{x: a, limits: {a: 100, b: 100, c: 3}, limit: '${limits.${x}}'}",
    )
    limits = {"max_restarts": 1, "timeout_s": "${limit}", "resume": True}
    leader, follower = pod(0, "x=a,b,c", **limits), pod(1, "x=a,b,c", **limits)
    # Once for each attempt.
    assert leader.wait(1).output.count("rank 1 on node2 raised ValueError: over there\n  Traceback") == 2
    assert "timeout_s=3" in leader.output
    follower.wait(1)
    app.forget_notes()
    app.touch("mended")
    for run in [pod(rank, "x=a,b,c", **limits) for rank in (0, 1)]:
        run.wait()
    assert app.facts("job") == [1, 1, 2, 2]


def test_nodes_need_no_shared_file_system(app, cluster):
    app.write("log.info('hello'); return RANK")
    app.sweep_dir.mkdir()
    own_disk = ["sh", "-c", 'mount -t tmpfs none "$0" && "$@" && cat "$0/0/app.rank1.log"', app.sweep_dir]
    command = app.command(nnodes=2, master_addr="node1")
    leader = app.spawn([*cluster.on("node1"), *command], {"DDP_LAUNCHER_KEY": "k"})
    follower = app.spawn([*cluster.on("node2"), *own_disk, *command], {"DDP_LAUNCHER_KEY": "k", "PET_NODE_RANK": "1"})
    assert follower.wait().output.count("hello") == 2
    leader.wait()
    assert not (app.sweep_dir / "0/app.rank1.log").exists()


@pytest.mark.parametrize("fault", ["killed", "link down"])
def test_a_lost_followers_job_runs_again_elsewhere(app, pod, cut_link, fault):
    app.write(WAITS)
    leader, follower = (pod(rank, "+x=1,2", nodes_per_job=1, n_jobs=2) for rank in (0, 1))
    app.wait_for_notes(2)
    follower.process.kill() if fault == "killed" else cut_link()
    reason = "has closed its connection" if fault == "killed" else "has not been heard"
    leader.wait_for_output(f"Job 1 (+x=2) failed: node node2 {reason}")
    follower.wait(-9 if fault == "killed" else 1)
    app.touch("go")
    leader.wait()
    assert app.facts("host") == ["node1", "node2", "node1"]
    assert app.values() == [0, 1]


@pytest.mark.parametrize("on_error", ["raise", "os.abort()"])
def test_jobs_that_span_a_lost_node_fail_and_name_it(app, pod, on_error):
    task = "dist.barrier(); note(); RANK and wait_for('never')\ntry: dist.barrier()\nexcept RuntimeError: "
    app.write(task + on_error, torch=True)
    leader, follower = (pod(rank, "+x=1,2", n_jobs=1, init_process_group=True) for rank in (0, 1))
    app.wait_for_notes(2)
    follower.process.kill()
    leader.wait(1)
    assert ["node node2 has closed its connection" in record["failure"] for record in app.records()] == [True, True]


@pytest.mark.parametrize("signum, code", [(signal.SIGKILL, 1), (signal.SIGTERM, 143)])
def test_followers_end_with_the_leader(app, pod, signum, code):
    app.write(WAITS)
    leader, follower = pod(0), pod(1)
    app.wait_for_notes(2)
    leader.process.send_signal(signum)
    follower.wait(code)


def test_a_signal_to_every_launcher_reaches_each_rank_once(app, pod):
    app.write(
        "signal.signal(signal.SIGUSR1, lambda *_: note(got=True)); note(ready=True); wait_for('go'); time.sleep(1)"
    )
    runs = [pod(0), pod(1)]
    app.wait_for_notes(2, "ready")
    for run in runs:
        run.process.send_signal(signal.SIGUSR1)
    app.wait_for_notes(2, "got")
    app.touch("go")
    for run in runs:
        run.wait(1)
    assert [note["rank"] for note in app.notes("got")] == [0, 1]
    assert app.statuses() == ["interrupted"]  # it has returned soon after the signal, so perhaps because of it
