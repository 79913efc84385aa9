"""Records, resume and the folder's lock, in real sweeps. tests/unit has the rules for matching jobs."""

import json
import shutil
import socket
from pathlib import Path

import hydra
import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from harness import HYDRA_DDP

TASK = """
    note(x=str(cfg.x), folder=os.path.basename(HydraConfig.get().runtime.output_dir))
    assert cfg.x != "bad" or (HERE / "mended").exists()
    return cfg.x
"""
CONFIG = "{x: 0, stamp: '${now:%f}', data: '${oc.env:DATA,none}'}"


@pytest.fixture
def swept(app):
    app.write(TASK, config=CONFIG).run("x=1,2")
    app.forget_notes()
    return app


@pytest.mark.quick
def test_only_unfinished_jobs_run_again(app):
    app.write(TASK, config=CONFIG).run("x=1,bad,3", code=1)
    app.forget_notes()
    app.touch("mended")
    app.sweep_dir = app.sweep_dir.rename(app.folder / "moved")
    output = app.run("x=1,bad,3", resume=True, n_jobs=1, grace_s=5, nproc_per_node=2)
    assert "its world size was 1 and would now be 2" in output
    assert app.facts("x") == ["bad", "bad"]
    assert app.values() == [1, "bad", 3]


def test_saved_values_are_handed_back_with_their_types(app):
    app.write(
        "note(); return VALUES[JOB]",
        top="""
            import collections
            Point = collections.namedtuple("Point", "x")
            VALUES = [None, {"a": [1.5]}, (1, 2), {1: 2}, float("inf"), Point(1), "x" * 10000]
        """,
        guard="""
            from hydra._internal.hydra import Hydra
            multirun = Hydra.multirun
            def checked(*args, **kwargs):
                values = [result.return_value for result in multirun(*args, **kwargs)[0]]
                note(equal=values == VALUES and list(map(type, values)) == list(map(type, VALUES)))
            Hydra.multirun = checked
        """,
    )
    for _ in range(2):
        app.run("+x=range(7)", resume=True)
    assert app.facts("equal") == [True, True]
    assert app.facts("job") == [-1, -1, *range(7)]


def test_a_new_job_never_takes_a_finished_jobs_folder(swept):
    before = (swept.sweep_dir / "0/.hydra/config.yaml").read_text()
    assert "3 jobs: 3 done" in swept.run("x=5,1", resume=True)
    assert [(note["x"], note["job"], note["folder"]) for note in swept.notes()] == [("5", 2, "2")]
    swept.file("config.yaml", CONFIG.replace("{x: 0", "{depth: 2, x: 0"))
    assert "differs from that of the earlier job 0 in depth" in swept.run("x=1", resume=True)
    assert (swept.sweep_dir / "0/.hydra/config.yaml").read_text() == before
    assert sorted(record["folder"] for record in swept.records()) == ["0", "0-2", "1", "2"]


def test_a_taken_folders_job_is_named_by_the_overrides_that_differ(app):
    app.write(TASK, config=CONFIG).run("x=1", "+depth=2")
    output = app.run("x=5", "+depth=2", "hydra.sweep.subdir=0", resume=True)
    assert (
        "differs from that of the earlier job 0 in x. It runs in 0-2, since an earlier job has the folder 0." in output
    )


def test_without_resume_another_configs_folder_moves_aside_and_still_resumes(swept):
    assert "which is now in earlier/0-" in swept.run("x=7")
    (earlier,) = swept.sweep_dir.glob("earlier/*/.hydra/config.yaml")
    assert "x: 1" in earlier.read_text() and "x: 7" in (swept.sweep_dir / "0/.hydra/config.yaml").read_text()
    swept.run("x=1,2", resume=True)
    assert swept.facts("x") == ["7"]


def test_status_names_a_damaged_record_in_every_format(swept):
    (path := next(swept.sweep_dir.glob(".ddp/jobs/0-*.json"))).write_text('{"format": 1, "job": 0, "sta')
    for options in ([], ["--csv"], ["--json"]):
        assert path.name in swept.status(*options)


def test_a_newer_format_is_refused_by_name(swept):
    path = next(swept.sweep_dir.glob(".ddp/jobs/0-*.json"))
    path.write_text('{"format": 3}')
    for output in (swept.run("x=1,2", resume=True, code=1), swept.status(code=1)):
        assert f"{path} has format 3" in output
    assert not swept.notes()


@pytest.mark.quick
def test_format_1_opens_and_resumes(app):
    """These files stand for every sweep that users have stored. Never change them."""
    shutil.copytree(Path(__file__).parent / "format_1", app.sweep_dir / ".ddp/jobs")
    shown = json.loads(app.status("--json"))["jobs"]
    assert [(job["status"], job["value_text"]) for job in shown] == [
        ("done", "1"),
        ("failed", None),
        ("done", "[1, inf]"),
    ]
    app.write(TASK, config=CONFIG).touch("mended")
    app.run("x=1,bad,[1,inf]", "+hydra.job.env_set.MODE=a", resume=True)
    assert app.facts("x") == ["bad"]


def test_a_search_in_format_1_opens_and_goes_on_with_its_objective(app):
    """Version 0.1.0 wrote this folder, and ranked by the last logged value whatever was returned. Never change it."""
    shutil.copytree(Path(__file__).parent / "format_1_search", app.sweep_dir)
    assert [(job["status"], job["best"]) for job in load_results(app.sweep_dir)] == [
        ("done", False),
        ("pruned", False),
        ("done", True),
    ]
    task = """
        note()
        for step in range(3):
            log_metrics({"loss": cfg.x - step}, step=step)
        return -cfg.x
    """
    app.write(task, top="from ddp_launcher import log_metrics", config="{x: 0, stamp: '${now:%f}'}")
    pruner = "+hydra.sweeper.pruner={_target_:optuna.pruners.MedianPruner,n_startup_trials:1}"
    search = ["hydra/sweeper=ddp_optuna", "x=interval(0,1)", "hydra.sweeper.metric=loss", "hydra.sweeper.seed=1"]
    app.run(*search, pruner, "hydra.sweeper.n_trials=5", resume=True, n_jobs=1)
    jobs = load_results(app.sweep_dir)
    assert app.facts("job") == [3, 4] and len({job["x"] for job in jobs}) == 5
    assert [job["job"] for job in jobs if job["best"]] == [2]
    assert OmegaConf.load(app.sweep_dir / "optimization_results.yaml").best_value == jobs[2]["loss"]


def test_reruns_moves_and_a_final_round_in_format_1_open_and_resume(app):
    """Version 0.2.0 wrote these folders. Never change them."""
    shutil.copytree(Path(__file__).parent / "format_1_rounds", app.folder, dirs_exist_ok=True)
    app.write("note(x=cfg.x); log_metrics({'loss': 9})", top="from ddp_launcher import log_metrics")
    app.file("config.yaml", "{x: 0, seed: 0, data: '${oc.env:DATA,none}'}")
    for info in app.folder.glob("*/.ddp/sweep.json"):
        info.write_text(info.read_text().replace("/project", str(app.folder)))

    def resume(*words, data="images", code=0):
        return app.spawn([*HYDRA_DDP, "resume", *words], {"DATA": data}).wait(code).output

    assert "DATA (then set)" in resume("grid", data="other", code=1)
    for is_migrated in (False, True):
        grid = [(row["job"], row["x"], row["folder"][:8]) for row in load_results(app.folder / "grid")]
        assert grid[:3] == [(0, 3, "0"), (1, 2, "reruns/1"), (2, 1, "earlier/")] and len(grid) == 3 + is_migrated
        assert [row["job"] for row in load_results(app.folder / "search") if row["best"]] == [3, 4]
        resume("grid", "x=1,2,3,4"), resume("search", "hydra.sweeper.n_trials=4")
        assert app.facts("job") == [3, 7]
    assert {json.loads(path.read_text())["format"] for path in app.folder.glob("*/.ddp/jobs/*.json")} == {2}


def test_a_live_sweep_owns_its_folder_and_a_dead_one_does_not(app):
    first = app.write("note(); wait_for('go')").start("+x=1")
    app.wait_for_notes(1)
    saved = (app.sweep_dir / "multirun.yaml").read_text()
    assert f"still running (process {first.process.pid} on" in app.run("+x=2", code=1)
    assert (app.sweep_dir / "multirun.yaml").read_text() == saved
    assert json.loads(app.status("--json"))["live"]
    first.process.kill()
    app.assert_nothing_left()
    app.touch("go")
    app.run("+x=1", resume=True)
    assert [(record["status"], record["attempts"]) for record in app.records()] == [("done", 2)]


def test_a_moved_jobs_variables_and_subdir_follow_it(app):
    app.write(
        "return [cfg.folder, os.environ['CHECKPOINTS']]", config="folder: ${hydra:sweep.dir}/${hydra:sweep.subdir}"
    )
    for values in ("1", "2,1"):
        app.run(f"+x={values}", "+hydra.job.env_set.CHECKPOINTS=${hydra.runtime.output_dir}", resume=True)
    assert app.values() == [[str(app.sweep_dir / name)] * 2 for name in "01"]


def test_a_run_without_resume_replaces_the_earlier_one_even_if_it_is_cut_short(app):
    task = "note(); VERSION == 'fixed' and JOB == 1 and wait_for('go'); return VERSION"
    overrides = "+x=range(4)", "hydra.sweeper.max_batch_size=2"
    app.write(task, top="VERSION = 'buggy'").run(*overrides)
    run = app.write(task, top="VERSION = 'fixed'").start(*overrides, n_jobs=1)
    app.wait_for_notes(6)
    run.process.terminate()
    run.wait(143)
    app.touch("go")
    app.run(*overrides, resume=True)
    assert app.values() == ["fixed"] * 4


def test_records_say_how_a_job_ran(swept):
    swept.run("x=3,1,2", resume=True, nproc_per_node=2, env={"OMP_NUM_THREADS": "3"})
    new = swept.records()[2]
    assert (new["world_size"], new["threads"], new["hosts"]) == (2, 3, [socket.gethostname()])
    assert new["versions"]["hydra-core"] == hydra.__version__ and {"python", "torch"} < new["versions"].keys()
