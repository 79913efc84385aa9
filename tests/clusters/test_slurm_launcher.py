"""`hydra/launcher=ddp_slurm`, from node1 as the login node."""

import re
import shutil
import signal

import pytest

from harness import HYDRA_DDP, ROOT, wait_until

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

    def warn_of_time_limit(self):
        self.call("scancel", "--batch", "--signal=USR2", *self.queue())

    def wait_for_end(self):
        wait_until(lambda: not self.queue(), "an empty queue")


@pytest.fixture
def login(app, slurm):
    del app.env["CUDA_VISIBLE_DEVICES"]
    yield (login := Login(app, slurm))
    login.call("scancel", "--user=root")
    login.wait_for_end()


def test_jobs_run_on_the_granted_gpus_and_overrides_stay_text(app, login):
    app.sweep_dir = app.folder / "a b|100%j"
    app.write(f"{WHERE}; note(text=cfg.text, setup=os.environ['FROM_SETUP']); return cfg.x")
    text = '$(touch injected) `touch injected` "a" b; \\'
    request = {"nodes": 2, "tasks_per_node": 2, "gpus_per_task": 1, "setup": "['export FROM_SETUP=yes']"}
    output = (
        login.start("+x=0,1,2,3", f"+text='{text} '", nodes_per_job=1, mem_gb=0.5, standalone=True, **request)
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


def test_a_config_outside_the_config_folder_is_found_and_a_cancelled_submission_erases_nothing(app, login):
    app.write("note(); return cfg.word")
    app.script.write_text(app.script.read_text().replace('config_path="."', 'config_path="conf"'))
    app.file("conf/config.yaml", "defaults:\n  - ../common/base@_here_\n  - _self_")
    app.file("common/base.yaml", "word: found")
    login.start().wait()
    login.start("word=another", detach=True, **HELD).wait()
    copy = shutil.copytree(app.sweep_dir, app.folder / "copy", symlinks=True)
    assert "nothing was cancelled" in login.call(*HYDRA_DDP, "cancel", copy, code=1) and login.queue()
    login.hydra_ddp("cancel")
    assert not login.queue() and "nothing was submitted" in login.start(resume=True).wait().output
    assert app.values() == ["found"] and len(app.notes()) == 1 and (app.sweep_dir / "0/.hydra").is_dir()


def test_an_array_fills_one_table_and_a_resume_submits_only_what_is_left(app, login):
    config = "{data: '${oc.env:DATA}', hydra: {launcher: {setup: [export DATA=here]}}}"
    app.write(f"{WHERE}; assert cfg.x != 1 or (HERE / 'mended').exists(); return cfg.data and cfg.x", config=config)
    run = login.start("+x=range(5)", jobs_per_allocation=2, **HELD)
    run.wait_for_output("3 pending")
    assert "still in Slurm's queue" in login.start("+x=9").wait(1).output
    login.hydra_ddp("cancel", "3")
    assert "from now on has n_jobs=1" in login.hydra_ddp("resize", "1")
    login.release()
    assert "Job 1 failed: rank 0 raised AssertionError" in run.wait(1).output
    assert app.statuses() == ["done", "failed", "done", "cancelled", "done"]
    assert [log.read_text().count("n_jobs is now 1.") for log in app.sweep_dir.glob("slurm-*.log")] == [1] * 3
    first, second, third, fourth = app.facts("allocation")
    assert first == second and len({second, third, fourth}) == 3
    app.forget_notes()
    app.touch("mended")
    output = login.hydra_ddp("resume", "hydra.launcher.jobs_per_allocation=1", "~hydra.launcher.additional_parameters")
    assert "an array of 2 allocations" in output and "5 jobs: 5 done" in output
    assert app.facts("job") == [1, 3] and app.values() == [0, 1, 2, 3, 4]
    assert "nothing was submitted" in login.start("+x=range(5)", resume=True).wait().output


def test_a_grid_outlasts_a_preemption_and_time_limits_and_repeats_no_finished_job(app, login):
    task = """
        start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        note(start=start, now=[cfg.now, os.environ["NOW"]])
        assert cfg.x != 1
        if cfg.x == 2:
            handled = [signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM][start]
            signal.signal(handled, lambda *_: touch(f"saved{start}"))
            touch(f"training{start}")
            wait_for(f"saved{start}")
            start == 1 and os.system("scontrol requeue $SLURM_JOB_ID")  # as some frameworks do
            return "cut short"
        return cfg.x
    """
    app.write(task, config="{now: '${now:%M-%S}', hydra: {job: {env_set: {NOW: '${now:%H-%M-%S}'}}}}")
    run = login.start("+x=0,1,2,3", n_jobs=1, max_num_timeout=1)
    wait_until((app.folder / "training0").exists)
    login.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    for start in (1, 2, 3):
        wait_until((app.folder / f"training{start}").exists)
        login.warn_of_time_limit()
    assert "max_num_timeout=1 allows no further requeue" in run.wait(143).output
    assert app.statuses() == ["done", "failed", "interrupted", "waiting"] and (app.folder / "saved3").exists()
    assert [(note["job"], note["start"]) for note in app.notes()] == [(0, 0), (1, 0), (2, 0), (2, 1), (2, 2), (2, 3)]
    assert len({tuple(note["now"]) for note in app.notes() if note["job"] == 2}) == 1
    assert 'wait_for(f"saved{start}")' in (app.sweep_dir / "2/console/rank0.log").read_text(), "its stack at the limit"


def test_a_search_outlasts_slurms_own_warning_and_keeps_a_cancelled_trial(app, login):
    task = """
        note()
        set_limit = "scontrol update JobId=$SLURM_JOB_ID TimeLimit={}".format
        if JOB == 1 and "SLURM_RESTART_COUNT" not in os.environ:
            signal.signal(signal.SIGUSR2, lambda *_: touch("warned"))
            os.system(set_limit(5))  # Slurm looks at time limits every 30 s
            wait_for("warned")
            os.system(set_limit(60))
        JOB == 0 and wait_for("never")
        return cfg.x
    """
    app.write(task)
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=3", "+x=interval(0,1)"]
    run = login.start(*search, n_jobs=1, signal_delay_s=600)
    app.wait_for_notes(1)
    login.hydra_ddp("cancel", "0")
    run.wait()
    assert app.statuses() == ["cancelled", "done", "done"] and app.facts("job") == [0, 1, 1, 2]


def test_lightning_saves_at_the_time_limit_and_each_job_goes_on_from_its_own_step(app, login):
    app.script = ROOT / "examples/frameworks/lightning_time_limit.py"
    run = login.start("lr=0.1,0.01", "+steps=1000000", n_jobs=2, cpus_per_task=4)

    def logged(pattern):
        logs = [app.sweep_dir / f"{job}/lightning_time_limit.log" for job in (0, 1)]
        return [re.findall(pattern, log.read_text()) if log.exists() else [] for log in logs]

    wait_until(lambda: all(logged("Starting at")), "training")
    login.warn_of_time_limit()
    wait_until(lambda: all(len(found) == 2 for found in logged("Starting at")), "the requeue")
    login.hydra_ddp("cancel")
    run.wait(143)
    saved, started = logged(r"Saved at (.*)"), logged(r"Starting at (.*)")
    assert [found[0] for found in saved] == [found[1] for found in started] and saved[0][0] != saved[1][0]
    assert not any(found[0].startswith("step 0") for found in saved)


def test_ctrl_c_leaves_the_sweep_running_and_cancel_ends_it(app, login):
    run = app.write("note(); wait_for('never')") and login.start("+x=0,1", n_jobs=1)
    run.wait_for_output("1 running")
    app.wait_for_notes(1)
    run.process.send_signal(signal.SIGINT)
    assert "The sweep goes on in Slurm" in run.wait(130).output
    assert f"Slurm job {login.queue()[0]}: running" in login.hydra_ddp("status")
    login.hydra_ddp("cancel")
    login.wait_for_end()
    assert app.statuses() == ["cancelled", "cancelled"]
    assert "Rank 0 is at app.py" in (app.sweep_dir / "0/console/rank0.log").read_text()


def test_a_failed_setup_line_ends_the_allocation_and_its_log_is_shown(app, login):
    app.write("note()")
    output = login.start(setup="['source ./missing.sh','true']").wait(1).output
    assert "hydra.launcher.setup has failed" in output and "missing.sh: No such file" in output and not app.notes()
    assert "  source ./missing.sh" in login.hydra_ddp("status")


@pytest.mark.parametrize(
    "overrides, options, message",
    [
        ([], {"partition": "nowhere"}, "invalid partition specified: nowhere"),
        ([], {"gpus_per_node": 1, "nproc_per_node": 2}, "2 devices, and each requested node has 1"),
        ([], {"nnodes": 2}, "use hydra.launcher.nodes"),
        (["hydra/sweeper=ddp_optuna", "typo=interval(0,1)"], {}, "Could not override 'typo'"),
    ],
)
def test_a_bad_request_is_refused_on_the_login_node(app, login, overrides, options, message):
    app.write("note()")
    output = login.start(*overrides, **options).wait(1).output
    assert message in output and "Traceback" not in output
    assert not login.queue() and not app.records()


def test_a_final_round_goes_on_after_a_requeue(app, login):
    app.write("note(); JOB == 3 and 'SLURM_RESTART_COUNT' not in os.environ and wait_for('never'); return cfg.x")
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=2", "+x=interval(0,1)", "+seed=0"]
    final = ["hydra.sweeper.finalists=1", "+hydra.sweeper.final_params={seed:'1,2'}"]
    run = login.start(*search, *final, n_jobs=1, grace_s=1)
    app.wait_for_notes(4)
    login.warn_of_time_limit()
    run.wait()
    assert app.statuses() == ["done"] * 4 and app.facts("job") == [0, 1, 2, 3, 3]
    assert "best_jobs:\n- 2\n- 3\n" in (app.sweep_dir / "optimization_results.yaml").read_text()
