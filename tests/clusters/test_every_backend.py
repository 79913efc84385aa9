"""One set of behaviour, on this machine, among peers, through Slurm's queue and on Ray."""

import json
import re

import pytest

from harness import HYDRA_DDP, free_ports, settings, wait_until

TOP = "from ddp_launcher import log_metrics"


@pytest.fixture(scope="module", params=["local", "peers", "slurm", "ray"])
def backend(request, cluster):
    """What goes before the command, the launcher, and its settings. A job has two ranks, on two nodes if it can."""
    if request.param == "local":
        return [], "ddp", {"nproc_per_node": 2}
    if request.param == "peers":
        return cluster.mpich("-hosts", "node1,node2", "-n", "2"), "ddp", {}
    if request.param == "slurm":
        return request.getfixturevalue("slurm"), "ddp_slurm", {"nodes": 2, "cpus_per_task": 2}
    return request.getfixturevalue("ray"), "ddp_ray", {"nodes_per_job": 2}


@pytest.fixture
def start(app, backend):
    prefix, launcher, own = backend

    def start(*overrides, **options):
        return app.spawn([*prefix, *app.command(*settings(**own), *overrides, launcher=launcher, **options)])

    return start


def hydra_ddp(app, backend, command, *words):
    login = backend[0] if backend[1] == "ddp_slurm" else []
    return app.spawn([*login, *HYDRA_DDP, command, app.sweep_dir, *words]).wait().output


def test_variables_ports_retries_limits_and_resume(app, backend, start):
    task = """
        note(own=OWN, port=os.environ["MASTER_PORT"])
        if not (HERE / "mended").exists():
            assert not (RANK == 1 and (cfg.x == 1 and ATTEMPT == 0 or cfg.x == 2)), "planned"
            cfg.x == 3 and wait_for("never")
        return cfg.x
    """
    top = """
        OWN = os.environ.get("OWN")
        OmegaConf.register_new_resolver("limit", lambda x: 2 if x == 3 else 100)
    """
    app.write(task, top=top, config="{x: 0, hydra: {job: {env_set: {OWN: 'job-${x}'}}}}")
    options = {"max_restarts": 1, "timeout_s": "'${limit:${x}}'", "n_jobs": 4, "master_port": free_ports(8)}
    start("x=0,1,2,3", **options).wait(1)
    assert app.statuses() == ["done", "done", "failed", "failed"]
    assert [record["attempts"] for record in app.records()] == [1, 2, 2, 2]
    assert all(note["own"] == f"job-{note['job']}" for note in app.notes())
    assert len({note["port"] for note in app.notes() if note["attempt"] == 0}) == 4
    assert "rank 1" in app.records()[2]["failure"] and "planned" in (app.sweep_dir / "2/failure.txt").read_text()
    assert "timeout_s=2" in app.records()[3]["failure"]
    app.forget_notes()
    app.touch("mended")
    resume = [*HYDRA_DDP, "resume", app.sweep_dir, *settings(timeout_s=100)]
    if backend[0] and backend[1] == "ddp":
        assert "ran under MPICH with 2 tasks" in app.spawn(resume).wait(1).output
    app.spawn([*backend[0], *resume], cwd=app.tmp).wait()
    assert app.values() == [0, 1, 2, 3] and set(app.facts("job")) == {2, 3}


def test_resizing_pruning_cancelling_and_the_report(app, backend, start):
    task = """
        try:
            touch(f"{JOB}-{RANK}"); wait_for(f"{JOB}-0", f"{JOB}-1")
            for step in range(3):
                log_metrics({"loss": JOB * (step + 1)}, step)
            JOB == 0 and wait_for("never")
        finally:
            note(left=True)
    """
    top = f"{TOP}\nsignal.signal(signal.SIGTERM, lambda *_: sys.exit(1))"
    pruner = "{_target_:optuna.pruners.ThresholdPruner,upper:3.5}"
    search = [f"hydra.sweeper.{text}" for text in ("n_trials=3", "metric=loss", f"pruner={pruner}")]
    run = app.write(task, top=top) and start("hydra/sweeper=ddp_optuna", *search, "+x=interval(0,1)", n_jobs=1)
    wait_until(lambda: app.statuses() == ["running"] or run.process.poll() is not None)
    assert "n_jobs is now 2." in hydra_ddp(app, backend, "resize", "2")
    wait_until(lambda: app.statuses() == ["running", "done", "pruned"] or run.process.poll() is not None)
    login = backend[0] if backend[1] == "ddp_slurm" else []
    watcher = app.spawn([*login, *HYDRA_DDP, "status", "--watch", app.sweep_dir])
    watcher.wait_for_output("1 done, 1 pruned, 1 running")
    hydra_ddp(app, backend, "cancel", "0")
    assert "3 jobs: 1 done, 1 pruned, 1 cancelled" in watcher.wait().output
    assert all(record["peak_memory_mb"] > 20 for record in app.records())
    assert "Traceback" not in run.wait().output
    assert app.statuses() == ["cancelled", "done", "pruned"] and app.facts("job") == [0, 0, 1, 1, 2, 2]
    lines = (app.sweep_dir / "2/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [2, 4]
    assert "best_value: 3.0" in (app.sweep_dir / "optimization_results.yaml").read_text()
    hydra_ddp(app, backend, "report")
    assert '"counts":[["done",1],["pruned",1],["cancelled",1]]' in (app.sweep_dir / "report.html").read_text()


def test_a_search_for_each_method_and_a_resume_that_adds_one(app, backend, start):
    app.write("note(method=cfg.name); return cfg.x + cfg.seed", config="{defaults: [_self_, method: a], x: 2, seed: 0}")
    for name, space in {"a": "1,2", "b": "2,3"}.items():
        app.file(
            f"method/{name}.yaml",
            f"# @package _global_\nname: {name}\nhydra: {{sweeper: {{params: {{x: '{space}'}}}}}}",
        )
    search = ["for_each=method", "sampler=prior", "budget_s=1000", "finalists=1", "final_params={seed:10}"]
    start("hydra/sweeper=ddp_optuna", *(f"++hydra.sweeper.{each}" for each in search), "method=a").wait()
    assert set(app.facts("method")) == {"a"} and len(app.records()) == 2 + 2
    app.forget_notes()
    output = app.spawn([*backend[0], *HYDRA_DDP, "resume", app.sweep_dir, "method=a,b"]).wait().output
    assert set(app.facts("method")) == {"b"} and re.search(r"^a +11\b.*\nb +12\b", output, re.MULTILINE), output


def test_a_deadlock_fails_and_a_slow_job_shows_its_stacks(app, backend, start):
    task = """
        dist.init_process_group("gloo")
        if RANK == 1:
            dist.all_reduce(torch.ones(3)) if cfg.x == 0 else wait_for("go")
        dist.barrier()
    """
    app.write(task, torch=True)
    run = start("+x=0,1", n_jobs=2, stall_s=3)

    def has_failed_and_stalled():
        records = app.records()
        is_stalled = records[1:] and "rank 0 waits for rank 1, which is at app.py" in (records[1]["stall"] or "")
        return is_stalled and records[0]["status"] == "failed"

    wait_until(lambda: has_failed_and_stalled() or run.process.poll() is not None)
    failure = app.records()[0]["failure"]
    assert re.fullmatch(r"deadlock: rank 0 waits in barrier at .*; rank 1 waits in all_reduce of \[3\] .*", failure)
    stacks = hydra_ddp(app, backend, "stacks")
    assert "Rank 0 waits in barrier at app.py" in stacks and "Rank 1 is at app.py" in stacks
    assert "Rank 1 is at app.py" in (app.sweep_dir / "1/console/rank1.log").read_text()
    app.touch("go")
    run.wait(1)
    assert app.statuses() == ["failed", "done"]
