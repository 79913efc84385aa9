"""`hydra/launcher=ddp_slurm`, from node1 as the login node."""

import shutil
import signal

import pytest

from harness import HYDRA_DDP, wait_until

HELD = {"additional_parameters": "{hold:true}"}
WHERE = 'note(allocation=os.environ["SLURM_JOB_ID"], gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))'


class Login:
    def __init__(self, app, slurm):
        self.app, self.slurm = app, slurm

    def start(self, *overrides, **options):
        options = {"cpus_per_task": 2, **options}
        return self.app.spawn([*self.slurm, *self.app.command(*overrides, launcher="ddp_slurm", **options)])

    def call(self, *command, code=0):
        return self.app.spawn([*self.slurm, *command]).wait(code).output

    def hydra_ddp(self, command, *words, code=0):
        return self.call(*HYDRA_DDP, command, self.app.sweep_dir, *words, code=code)

    def queue(self):
        return self.call("squeue", "--noheader", "--format=%F").split()

    def release(self):
        self.call("scontrol", "release", self.queue()[0])

    def wait_for_end(self):
        wait_until(lambda: not self.queue(), "an empty queue")


@pytest.fixture
def login(app, slurm):
    del app.env["CUDA_VISIBLE_DEVICES"]
    yield (login := Login(app, slurm))
    login.call("scancel", "--user=root")
    login.wait_for_end()


def test_jobs_run_on_the_granted_gpus_and_overrides_stay_text(app, login):
    app.sweep_dir = app.folder / "a b 100%j"
    app.write(f"{WHERE}; note(text=cfg.text, setup=os.environ['FROM_SETUP']); return cfg.x")
    text = '$(touch injected) `touch injected` "a" b; \\'
    request = {"nodes": 2, "gpus_per_node": 2, "nodes_per_job": 1, "setup": "['export FROM_SETUP=yes']"}
    output = (
        login.start("+x=0,1,2,3", f"+text='{text} '", nproc_per_node=2, mem_gb=0.5, standalone=True, **request)
        .wait()
        .output
    )
    assert "Slurm job" in output and "4 jobs: 4 done" in output and app.values() == [0, 1, 2, 3]
    assert set(app.facts("text")) == {f"{text} "} and not (app.folder / "injected").exists()
    assert len(app.notes("gpus")) == 8 and set(app.facts("gpus")) == {"0,1"} and set(app.facts("setup")) == {"yes"}
    assert {host for record in app.records() for host in record["hosts"]} == {"node1", "node2"}


@pytest.mark.parametrize("form", ["plugin", "run"])
def test_jobs_run_the_project_as_it_was_submitted(app, login, form):
    files = {
        "helper.py": "WORD = 'old'",
        "late/part.py": "WORD = 'old'",
        "model/a.yaml": "word: old",
        "data.txt": "old",
    }
    task = """
        import late.part
        data = [Path("data.txt").read_text(), Path(__file__).with_name("data.txt").read_text()]
        return ["old", helper.WORD, late.part.WORD, cfg.word, cfg.model.word, *data]
    """
    app.write(task, top="import helper", config="{defaults: [_self_, {model: a}], word: old}")
    app.file("model/multirun.yaml", "word: a config like any other")
    paths = [app.script, app.folder / "config.yaml", *(app.file(name, text) for name, text in files.items())]
    if form == "plugin":
        output = login.start(detach=True, **HELD).wait().output
    else:
        output = login.call(*app.run_command("--nproc-per-node 2", "hydra/launcher=ddp_slurm", detach=True, **HELD))
    assert "Python and 3 YAML file(s)" in output
    status = login.hydra_ddp("status")
    assert "1 waiting" in status and "pending (JobHeld" in status
    login.hydra_ddp("report")
    for path in paths:
        path.write_text(path.read_text().replace("old", "new"))
    (app.folder / "helper.py").unlink()
    login.release()
    login.wait_for_end()
    assert app.values() == [["old"] * 5 + ["new"] * 2], login.hydra_ddp("status")


def test_a_config_outside_the_config_folder_is_found_and_said_to_be_live(app, login):
    app.write("return cfg.word")
    app.script.write_text(app.script.read_text().replace('config_path="."', 'config_path="conf"'))
    app.file("conf/config.yaml", "defaults:\n  - ../common/base@_here_\n  - _self_")
    app.file("common/base.yaml", "word: found")
    assert "named with ../ reaches waiting jobs" in login.start().wait().output
    assert app.values() == ["found"]


def test_an_array_fills_one_table_and_a_resume_submits_only_what_is_left(app, login):
    config = "{data: '${oc.env:DATA}', hydra: {launcher: {setup: [export DATA=here]}}}"
    app.write(f"{WHERE}; assert cfg.x != 1 or (HERE / 'mended').exists(); return cfg.data and cfg.x", config=config)
    run = login.start("+x=range(5)", jobs_per_allocation=2, **HELD)
    run.wait_for_output("3 pending")
    assert "still in Slurm's queue" in login.start("+x=9").wait(1).output
    login.hydra_ddp("cancel", "3")
    login.release()
    assert "Job 1 failed: rank 0 raised AssertionError" in run.wait(1).output
    assert app.statuses() == ["done", "failed", "done", "cancelled", "done"]
    first, second, third, fourth = app.facts("allocation")
    assert first == second and len({second, third, fourth}) == 3
    app.forget_notes()
    app.touch("mended")
    output = login.start("+x=range(5)", jobs_per_allocation=1, resume=True).wait().output
    assert "an array of 2 allocations" in output and "5 jobs: 5 done" in output
    assert app.facts("job") == [1, 3] and app.values() == [0, 1, 2, 3, 4]
    assert "nothing was submitted" in login.start("+x=range(5)", resume=True).wait().output


SAVING = """
    note(restarts=os.environ.get("SLURM_RESTART_COUNT", "0"))
    assert cfg.x != 1
    if cfg.x == 2 and not (HERE / "saved").exists():
        signal.signal(signal.{0}, lambda *_: touch("saved"))
        touch("training")
        wait_for("saved")
        {1}
        return "cut short"
    return cfg.x
"""
REQUEUE = "os.system('scontrol requeue $SLURM_JOB_ID')"


@pytest.mark.parametrize(
    "cause, signal_name, after_saving",
    [("time", "SIGUSR2", ""), ("warning", "SIGUSR1", REQUEUE), ("preemption", "SIGTERM", "")],
)
def test_a_sweep_is_requeued_once_and_repeats_no_finished_job(app, login, cause, signal_name, after_saving):
    app.write(SAVING.format(signal_name, after_saving))
    # Slurm looks at time limits every 30 s, and so warns up to that much early.
    limit = {"timeout_min": 1, "signal_delay_s": 10} if cause == "time" else {}
    run = login.start("+x=0,1,2,3", n_jobs=1, **limit)
    wait_until((app.folder / "training").exists)
    if cause == "warning":
        login.call("scancel", "--batch", "--signal=USR2", *login.queue())
    if cause == "preemption":
        login.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    run.wait(1)
    assert app.statuses() == ["done", "failed", "done", "done"] and app.values() == [0, None, 2, 3], run.output
    runs = [(note["job"], note["restarts"]) for note in app.notes()]
    assert runs == [(0, "0"), (1, "0"), (2, "0"), (2, "1"), (3, "1")]


def test_a_busy_controller_does_not_cost_the_requeue(app, login):
    for name in ("squeue", "scontrol"):
        fails_once = f'mkdir "$0.failed" && echo "{name}: timed out" >&2 && exit 1'
        app.file(f"busy/{name}", f'#!/bin/sh\n{fails_once}\nexec {shutil.which(name)} "$@"\n')
        (app.folder / "busy" / name).chmod(0o755)
    run = app.write(SAVING.format("SIGTERM", "")) and login.start("+x=2", setup=f"['PATH={app.folder}/busy:$PATH']")
    wait_until((app.folder / "training").exists)
    login.call("scancel", "--batch", "--signal=USR2", *login.queue())
    run.wait()
    log = next(app.sweep_dir.glob("slurm-*.log")).read_text()
    assert "Trying again: squeue: timed out" in log and "Trying again: scontrol: timed out" in log
    assert app.values() == [2] and [note["restarts"] for note in app.notes()] == ["0", "1"]


def test_the_last_timeout_says_how_to_go_on(app, login):
    run = app.write(SAVING.format("SIGTERM", "")) and login.start("+x=2", max_num_timeout=0)
    wait_until((app.folder / "training").exists)
    login.call("scancel", "--batch", "--signal=USR2", *login.queue())
    assert "max_num_timeout=0 allows no further requeue" in run.wait(143).output
    assert app.statuses() == ["interrupted"] and (app.folder / "saved").exists()


def test_ctrl_c_leaves_the_sweep_running_and_cancel_ends_it(app, login):
    run = app.write("note(); wait_for('never')") and login.start("+x=0,1", n_jobs=1)
    run.wait_for_output("1 running")
    run.process.send_signal(signal.SIGINT)
    assert "The sweep goes on in Slurm" in run.wait(130).output
    assert f"Slurm job {login.queue()[0]}: running" in login.hydra_ddp("status")
    login.hydra_ddp("cancel")
    login.wait_for_end()
    assert app.statuses() == ["cancelled", "cancelled"]


def test_an_allocation_that_dies_before_the_sweep_shows_its_log(app, login):
    app.write("note()")
    output = login.start(setup="['echo no such module; exit 3']").wait(1).output
    assert "ended before its sweep did" in output and "  no such module" in output
    assert "  no such module" in login.hydra_ddp("status")


@pytest.mark.parametrize(
    "overrides, options, message",
    [
        ([], {"partition": "nowhere"}, "invalid partition specified: nowhere"),
        ([], {"gpus_per_node": 1, "nproc_per_node": 2}, "2 devices, and each requested node has 1"),
        ([], {"nnodes": 2}, "use hydra.launcher.nodes"),
        ([], {"timeout_min": 1}, "signal_delay_s=120 would stop the sweep at its start"),
        ([], {"additional_parameters": "{array:'0-3'}"}, "Use hydra.launcher.jobs_per_allocation"),
        (["hydra/sweeper=ddp_optuna"], {"jobs_per_allocation": 1}, "Use hydra.launcher.jobs_per_allocation=all"),
        (["hydra/sweeper=ddp_optuna", "typo=interval(0,1)"], {}, "Could not override 'typo'"),
    ],
)
def test_a_bad_request_is_refused_on_the_login_node(app, login, overrides, options, message):
    app.write("note()")
    output = login.start(*overrides, **options).wait(1).output
    assert message in output and "Traceback" not in output
    assert not login.queue() and not app.records()
