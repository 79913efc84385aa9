"""`detach=true`, `hydra-ddp resize` and `hydra-ddp resume`, with real processes."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil

from harness import HYDRA_DDP, free_ports, settings, wait_until

# Each job runs until the test lets it go.
HELD = """
note(x=cfg.x, folder=HydraConfig.get().runtime.output_dir, ours=[name for name in os.environ if "LAUNCHER_RE" in name])
wait_for(f"go{JOB}")
return cfg.x
"""
CALLBACK = """
from hydra.experimental.callback import Callback

class Note(Callback):
    def on_multirun_start(self, config, **_):
        self.folder = os.path.abspath(config.hydra.sweep.dir)

    def on_multirun_end(self, config, **_):
        note(ended_in=self.folder)
"""


def hydra_ddp(app, *words, code=0, env=None):
    """From another working directory."""
    return app.spawn([*HYDRA_DDP, *words], env, cwd=app.tmp).wait(code).output


def let_go(app, *jobs):
    for job in jobs:
        app.touch(f"go{job}")


def wait_for_statuses(app, text):
    wait_until(lambda: app.statuses() == text.split(), text)


def test_a_detached_grid_is_resized_cancelled_moved_and_resumed(app):
    config = """
    x: 0
    data: ${oc.env:DATA}
    hydra:
      sweep: {dir: 'runs/it''s ${now:%f}'}
      callbacks: {note: {_target_: __main__.Note}}
    """
    app.write(HELD, top=CALLBACK, config=config, after="note(after_main=True)")
    command = [sys.executable, "app.py", "hydra/launcher=ddp", *settings(detach=True, n_jobs=1), "x=0,1,2,3,4", "-m"]
    reader, writer = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [writer]}
    run = app.spawn(command, {"DATA": "secret-1", "OMP_NUM_THREADS": "3"}, **pipes)
    os.close(writer)
    printed = run.process.communicate()[0].decode()  # so the sweep holds neither of these pipes
    with open(reader) as pipe:
        assert pipe.read() == ""
    run.wait()
    (app.sweep_dir,) = (app.folder / "runs").iterdir()
    assert len(app.records()) == 5 and "status --watch" in printed and str(app.sweep_dir / "launcher.log") in printed
    launcher = psutil.Process(int(re.search(r"process (\d+)", printed)[1]))
    assert os.getsid(launcher.pid) == launcher.pid and launcher.terminal() is None
    info = (app.sweep_dir / ".ddp/sweep.json").read_text()
    assert json.loads(info)["command"] == command and "secret-1" not in info

    wait_for_statuses(app, "running waiting waiting waiting waiting")
    assert hydra_ddp(app, "resize", app.sweep_dir, 3) == "n_jobs is now 3.\n"
    wait_for_statuses(app, "running running running waiting waiting")
    assert "The 3 running jobs may finish" in hydra_ddp(app, "resize", app.sweep_dir, 1)
    let_go(app, 0, 1)
    wait_for_statuses(app, "done done running waiting waiting")
    assert "still running" in hydra_ddp(app, "resume", app.sweep_dir, code=1, env={"DATA": "secret-1"})
    assert app.statuses()[3] == "waiting" and [path.name for path in app.sweep_dir.glob("*.log")] == ["launcher.log"]
    hydra_ddp(app, "cancel", app.sweep_dir)
    app.assert_nothing_left()
    assert "Job 1 (x=1) done" in (app.sweep_dir / "launcher.log").read_text()

    app.sweep_dir = app.sweep_dir.rename(app.folder / "moved, it's")
    app.forget_notes()
    let_go(app, *range(6))
    assert "DATA (then set)" in hydra_ddp(app, "resume", app.sweep_dir, code=1)
    hydra_ddp(app, "resume", os.path.relpath(app.sweep_dir, app.tmp), "x=range(6)", env={"DATA": "secret-1"})
    app.assert_nothing_left()
    assert app.values() == list(range(6)) and app.facts("x") == [2, 3, 4, 5] and app.facts("ours") == [[]] * 4
    assert {record["threads"] for record in app.records()} == {3}
    assert app.facts("folder") == [str(app.sweep_dir / str(job)) for job in range(2, 6)]
    assert app.facts("ended_in") == [str(app.sweep_dir)] and app.facts("after_main") == [True]


def test_a_resume_names_every_changed_variable_that_would_make_the_jobs_new(app):
    config = """
    x: 0
    hydra:
      job:
        env_copy: [COPIED, TMPDIR]
        env_set: {CACHE: '${oc.env:IN_ENV_SET,none}'}
    """
    app.write("note(x=cfg.x)", config=config)
    then = {"COPIED": "1", "IN_ENV_SET": "1", "SWEPT": "1", "TMPDIR": str(app.tmp)}
    app.run("x=0,'${oc.env:SWEPT,2}'", env=then)
    now = {"TMPDIR": str(app.folder)}
    output = hydra_ddp(app, "resume", app.sweep_dir, code=1, env=now)
    assert sorted(re.findall(r"(\w+) \(then set\)", output)) == ["COPIED", "IN_ENV_SET", "SWEPT"]
    hydra_ddp(app, "resume", app.sweep_dir, env=then | now)
    assert len(app.notes()) == 2


def test_bad_input_ends_a_detached_command_with_its_error(app):
    app.write(HELD, config="x: 0")
    output = app.run("x=range(250)", "y=1", detach=True, code=1)
    assert "Could not override 'y'" in output and not list(app.sweep_dir.glob("*.log"))
    output = app.run(detach=True, code=1, env={"SLURM_JOB_ID": "7"})
    assert "the end of Slurm job 7 would end the sweep" in output and app.notes() == []


def test_a_single_job_under_the_run_command_keeps_its_folder(app):
    app.write(HELD, config="x: 7\nhydra: {run: {dir: 'runs/${now:%f}'}}")
    app.spawn([*HYDRA_DDP, "run", "--nproc-per-node=2", "-m", "app", *settings(detach=True)]).wait()
    (app.sweep_dir,) = (app.folder / "runs").iterdir()
    app.wait_for_notes(2)
    os.kill(int((app.sweep_dir / ".ddp/lock").read_text().split()[1]), signal.SIGKILL)
    app.assert_nothing_left()
    app.sweep_dir = app.sweep_dir.rename(app.folder / "moved")
    let_go(app, 0)
    output = hydra_ddp(app, "resume", app.sweep_dir, "hydra.launcher.detach=false")
    assert app.values() == [7] and "no effect" not in output and app.facts("ours") == [[]] * 4
    assert app.facts("folder").count(str(app.sweep_dir)) == 2
    assert [record["folder"] for record in app.records()] == ["."] and not list((app.folder / "runs").iterdir())


def test_a_search_on_two_detached_nodes_is_resized_and_resumed(app):
    app.write(HELD, config="x: 0.0")
    search = ["hydra/sweeper=ddp_optuna", "x=interval(0,1)", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1"]
    peers = {"nnodes": 2, "master_port": free_ports(8), "nodes_per_job": 1, "detach": True}
    runs = [app.start(*search, node_rank=rank, **peers) for rank in (0, 1)]
    assert "hydra-ddp cancel" in runs[0].wait().output and "This node has joined" in runs[1].wait().output
    wait_for_statuses(app, "running")
    hydra_ddp(app, "resize", app.sweep_dir, 2)
    wait_for_statuses(app, "running running")
    let_go(app, 0, 1, 2, 3)
    app.assert_nothing_left()
    assert len({record["hosts"][0] for record in app.records()}) == 2
    resume = [*HYDRA_DDP, "resume", app.sweep_dir, "hydra.sweeper.n_trials=4", "hydra.launcher.detach=false"]
    for run in [app.spawn([*resume, f"hydra.launcher.node_rank={rank}"]) for rank in (0, 1)]:
        run.wait()
    assert app.statuses() == ["done"] * 4 and len(app.notes("x")) == 4
