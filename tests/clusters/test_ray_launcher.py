"""`hydra/launcher=ddp_ray`, with the driver on the head. Ray's GPUs are made up."""

import contextlib
import json
import re
import sys
from pathlib import Path

import psutil
import pytest

from ddp_launcher.backends.ray.files import refuse_temporary
from ddp_launcher.errors import LauncherError
from harness import HYDRA_DDP, App, settings, wait_until

CONNECT = "import json, ray; ray.init('auto', logging_level='ERROR')\n"
PLACE = 'note(host=os.uname().nodename, gpus=os.environ["CUDA_VISIBLE_DEVICES"].split(","))'


def start(app, ray, *overrides, **options):
    marked = settings(runtime_env=f"{{env_vars:{{TEST_MARK:'{app.mark}'}}}}") * ("runtime_env" not in options)
    return app.spawn([*ray, *app.command(*marked, *overrides, launcher="ddp_ray", **options)])


def wait_for_free(app, ray, **amounts):
    code = f"{CONNECT}import time\nwhile not ray.available_resources().items() >= {amounts}.items(): time.sleep(0.1)"
    app.spawn([*ray, sys.executable, "-c", code]).wait()


def test_jobs_get_only_granted_gpus_and_give_them_back(app, ray):
    other_user = """
@ray.remote(num_gpus=3)
class Holder:
    def gpus(self): return [[os.uname().nodename, gpu] for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
holder = Holder.remote()
print("holds", json.dumps(ray.get(holder.gpus.remote())), flush=True)
time.sleep(3000)"""
    holder = app.spawn([*ray, sys.executable, "-c", f"import os, time\n{CONNECT}{other_user}"])
    holder.wait_for_output("]]")
    held = json.loads(holder.output.partition("holds")[2].splitlines()[0])
    run = start(app.write(f"{PLACE}; wait_for('end' if JOB == 0 else 'go')"), ray, "+x=range(7)", detach=True)
    run.wait()
    used = [[note["host"], *note["gpus"]] for note in app.wait_for_notes(5)]
    assert sorted(used + held) == [[host, gpu] for host in ("node1", "node2") for gpu in "0123"]
    app.spawn([*HYDRA_DDP, "resize", app.sweep_dir, "1"]).wait()
    app.touch("go")
    wait_for_free(app, ray, GPU=4)  # while job 0 still runs
    assert app.statuses()[5:] == ["waiting"] * 2
    app.touch("end")
    wait_until(lambda: "7 jobs: 7 done" in (app.sweep_dir / "launcher.log").read_text())
    assert len(app.notes()) == 7 and all([note["host"], *note["gpus"]] in used for note in app.notes())
    holder.process.kill()


def test_a_bad_card_is_set_aside_and_not_granted_again(app, ray):
    task = """
        if (os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"]) == ("node2", "1"):
            wait_for(*(f"running-node2-{card}" for card in "023"))
            touch(f"failure{len(list(HERE.glob('failure*')))}")
            raise RuntimeError("CUDA out of memory")
        touch(f"running-{os.uname().nodename}-{os.environ['CUDA_VISIBLE_DEVICES']}"); wait_for("failure2")
    """
    output = start(app.write(task), ray, "+x=range(16)").wait().output
    assert re.search(r"Setting aside device \S+:1: jobs", output)
    assert app.statuses() == ["done"] * 16 and len(list(app.folder.glob("failure*"))) == 3


def test_a_job_spans_nodes_and_runs_again_on_one(app, ray):
    task = f'{PLACE}; dist.init_process_group("gloo"); dist.all_reduce(sum := torch.tensor(RANK)); return int(sum)'
    start(app.write(task, torch=True), ray, nodes_per_job=2, nproc_per_node=2).wait()
    assert app.values() == [6] and sorted(app.facts("host")) == ["node1", "node1", "node2", "node2"]
    assert all(len(gpus) == 2 for gpus in app.facts("gpus"))
    app.forget_notes()
    app.spawn([*ray, *HYDRA_DDP, "rerun", app.sweep_dir, "0"]).wait()
    assert app.facts("rank") == [0, 1, 2, 3] and len(set(app.facts("host"))) == 1


@pytest.mark.parametrize("form", ["task", "script"])
def test_nodes_need_no_copy_of_the_project_and_no_shared_disk(app, ray, cluster, form):
    (folder := Path(cluster.env["CLUSTER_DIR"], "ray", "private", form)).mkdir()
    hidden = App(folder)
    hidden.env, hidden.mark = app.env, app.mark
    hidden.file("tools/deep/part.py", "WORD = 'shipped'")
    app.file("data/words.txt", "from working_dir")
    task = """
        import tools.deep.part
        print("printed by", RANK); log.info(f"logged in attempt {ATTEMPT}")
        ddp_launcher.log_metrics({"loss": cfg.x})
        assert (cfg.x, RANK) != (1, 1), "planned"
        Path(HydraConfig.get().runtime.output_dir, f"model{RANK}.pt").write_bytes(b"weights" * 5_000_000)
        print('works in', os.getcwd(), 'and not in', next(path for path in sys.path if '_ray_pkg_' in path))
        return [tools.deep.part.WORD, os.environ["GIVEN"], cfg.own, Path("words.txt").read_text()]
    """
    hidden.write(task, top="import ddp_launcher", config="own: ${oc.env:OWN,default}").env["OWN"] = "the driver's"
    runtime_env = f"{{env_vars:{{GIVEN:passed,TEST_MARK:'{app.mark}'}},working_dir:{app.folder}/data}}"
    options = {"nproc_per_node": 2, "max_restarts": 1, "run_in_ranks": form, "runtime_env": runtime_env}
    output = start(hidden, ray, "+x=0,1", **options).wait(1).output
    assert hidden.values() == [["shipped", "passed", "the driver's", "from working_dir"], None], output
    assert "does not see the sweep's folder" in output and "[job 0 rank 1] printed by 1" in output
    assert "edit" not in output
    cwd, rays_copy = map(Path, re.search(r"works in (\S+) and not in (\S+)", output).groups())
    assert cwd.parent == hidden.sweep_dir / "working_dir"
    with pytest.raises(LauncherError, match="which Ray deletes"):
        refuse_temporary(rays_copy / "multirun")
    done, failed = hidden.sweep_dir / "0", hidden.sweep_dir / "1"
    assert (done / "model1.pt").read_bytes() == b"weights" * 5_000_000
    assert (done / "console/rank1.log").read_text().count("printed by 1") == 1
    assert (done / ".hydra/config.yaml").read_text().endswith("x: 0\n") and '"loss": 0' in (
        done / "metrics.jsonl"
    ).read_text()
    assert [(failed / "app.rank1.log").read_text().count(f"in attempt {n}") for n in (0, 1)] == [1, 1]
    assert 'assert (cfg.x, RANK) != (1, 1), "planned"' in (failed / "failure.txt").read_text()


def test_a_search_shows_the_autoscaler_a_demand_for_n_jobs(app, ray):
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=9", "hydra.sweeper.n_jobs=3", "+x=interval(0,1)"]
    run = start(app.write("note()"), ray, *search, resources="{absent:1}")
    run.wait_for_output("A job waits until Ray grants")
    pending = "[group['state'] for group in ray.util.placement_group_table().values()].count('PENDING')"
    assert "3 pending" in app.spawn([*ray, sys.executable, "-c", f"{CONNECT}print({pending}, 'pending')"]).wait().output
    run.process.terminate()
    run.wait(143)


def test_a_job_waits_for_a_node_and_outlives_its_loss_but_not_its_lack_of_memory(app, ray, cluster):
    app.write("note(); wait_for('never')")
    run = start(app, ray, resources="{extra:1}", devices_per_rank=0)
    run.wait_for_output("A job waits until Ray grants 1 node(s) with 1 CPU, 1 extra each. Only 0 of its nodes")
    try:
        cluster.call("ray", "add")
        app.wait_for_notes(1)
        cluster.call("ray", "remove")
        run.wait_for_output("starts again")
        cluster.call("ray", "add")
        app.wait_for_notes(2)
        with Path(cluster.env["CLUSTER_DIR"], "ray", "meminfo-extra").open("r+") as meminfo:
            text = meminfo.read().replace(" 3000000 kB", " 0001000 kB")
            meminfo.seek(0)
            meminfo.write(text)
        run.wait(1)
    finally:
        cluster.call("ray", "remove")
    (record,) = app.records()
    assert record["attempts"] == 2 and "ran out of memory" in record["failure"]


def test_a_killed_agent_is_replaced_and_its_job_runs_again(app, ray):
    run = start(app.write("note(); ATTEMPT or wait_for('never'); return ATTEMPT"), ray)
    rank = psutil.Process(app.wait_for_notes(1)[0]["pid"])
    next(parent for parent in rank.parents() if parent.cmdline()[0].startswith("ray::Agent")).kill()
    assert "was lost" in run.wait().output and app.values() == [1]


def test_nothing_is_left_after_sigkill_of_the_driver(app, ray):
    task = (
        "import subprocess; note(child=subprocess.Popen(['sleep', '300'], start_new_session=True).pid); wait_for('x')"
    )
    run = start(app.write(task), ray, "+x=0,1", nproc_per_node=3)
    pids = [pid for note in app.wait_for_notes(6) for pid in (note["pid"], note["child"])]
    run.process.kill()
    wait_for_free(app, ray, GPU=8, CPU=16)

    def lives(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(lives, pids)), "the ranks' end", timeout_s=20)


@pytest.mark.parametrize(
    "override, message",
    [
        ("+hydra.job.env_set.CUDA_VISIBLE_DEVICES=0", "Ray picks the GPUs"),
        ("hydra.launcher.nnodes=2", "use hydra.launcher.nodes_per_job"),
        ("hydra.launcher.resources={GPU:0.5}", "jobs_per_device"),
        ("hydra.launcher.runtime_env={env_vars:3}", "Ray refuses"),
    ],
)
def test_bad_input(app, ray, override, message):
    output = start(app.write("note()"), ray, override).wait(1).output
    assert message in output and "Traceback" not in output and not app.notes()


def test_without_a_cluster_it_says_how_to_start_one(app, cluster):
    # On a node of its own, since Ray looks for a running head among all processes.
    alone = [*cluster.on("node2"), "unshare", "--pid", "--fork", "--mount-proc"]
    run = app.spawn([*alone, *app.write("note()").command(launcher="ddp_ray")], {"RAY_USAGE_STATS_ENABLED": "0"})
    assert "Start one with `ray start --head`" in run.wait(1).output
