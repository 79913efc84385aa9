"""Records, resume and the folder's lock."""

import json
import re
import shutil
import socket
from pathlib import Path

import hydra
import pytest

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


def test_only_unfinished_jobs_run_again(app):
    app.write(TASK, config=CONFIG).run("x=1,bad,3", code=1)
    app.forget_notes()
    app.touch("mended")
    app.run("x=1,bad,3", resume=True, n_jobs=1, grace_s=5, nproc_per_node=2)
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
    output = swept.run("x=5,1,2", resume=True)
    assert [(note["x"], note["folder"]) for note in swept.notes()] == [("5", "0-2")]
    assert "folder 0 holds a job with another config (x=1)" in output
    assert (swept.sweep_dir / "0/.hydra/config.yaml").read_text() == before
    assert [(record["value"], record["folder"]) for record in swept.records()] == [(5, "0-2"), (1, "0"), (2, "1")]


@pytest.mark.parametrize("change", ["yaml", "env_set", "oc.env"])
def test_what_makes_a_job_new(swept, change):
    if change == "yaml":
        swept.file("config.yaml", CONFIG.replace("{x: 0", "{depth: 2, x: 0"))
    overrides = ["+hydra.job.env_set.MODE=fast"] * (change == "env_set")
    swept.run("x=1,2", *overrides, resume=True, env={"DATA": "other"} if change == "oc.env" else {})
    assert swept.facts("folder") == ["0-2", "1-2"]


@pytest.mark.parametrize(
    "config, second",
    [
        ("x: ${hydra:runtime.choices.data}", ["+data=b"]),
        ("x: ${oc.env:SLURM_ARRAY_TASK_ID}", ["+data=a"]),
        ("x: ${hydra:job.num}", ["+data=b,a"]),
    ],
)
def test_what_a_config_reads_from_outside_makes_a_job_new(app, config, second):
    for name in "ab":
        app.file(f"data/{name}.yaml", "{}")
    app.write(TASK, config=config).run("+data=a", env={"SLURM_ARRAY_TASK_ID": "1"})
    assert "done already" not in app.run(*second, resume=True, env={"SLURM_ARRAY_TASK_ID": "2"})


def test_status_sets_earlier_runs_jobs_apart_and_unreached_jobs_keep_their_cause(app):
    app.write(TASK, config=CONFIG).run("x=bad", "+y=1,2", code=1)
    app.run("x=bad", "+y=1,2", resume=True, on_failure="stop", n_jobs=1, code=1)
    assert [(record["attempts"], record["failure"][:6]) for record in app.records()] == [(2, "rank 0"), (1, "rank 0")]
    app.run("x=1", resume=True)
    assert app.status().endswith("1 job: 1 done\n2 more from earlier runs in this folder: add --all.\n")


def test_equal_jobs_are_counted(app):
    app.write(TASK, config=CONFIG).run("x=1,1")
    app.run("x=1,1,1", resume=True)
    assert app.facts("folder") == ["0", "1", "2"]


def test_without_resume_overwriting_is_said_and_the_old_record_goes(swept):
    assert "writes over a finished job" in swept.run("x=7")
    swept.run("x=1,2", resume=True)
    assert sorted(swept.facts("x")) == ["1", "7"]


@pytest.mark.parametrize("torn", ["", '{"format": 1, "job": 0, "sta', "[]", '{"format": 1}'])
def test_a_torn_record_means_not_done(swept, torn):
    next(swept.sweep_dir.glob(".ddp/jobs/0-*.json")).write_text(torn)
    swept.run("x=1,2", resume=True)
    assert swept.facts("folder") == ["0"]


def test_a_newer_format_is_refused_by_name(swept):
    path = next(swept.sweep_dir.glob(".ddp/jobs/0-*.json"))
    path.write_text('{"format": 2}')
    for output in (swept.run("x=1,2", resume=True, code=1), swept.status(code=1)):
        assert f"{path} has format 2" in output
    assert not swept.notes()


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
    assert app.values() == [[str(app.sweep_dir / name)] * 2 for name in ("0-2", "0")]


@pytest.mark.parametrize(
    "config, variable",
    [
        ("x: ${oc.env:MASTER_SEED}", "MASTER_SEED"),
        ("x: ${oc.env:PET_DATA_DIR}", "PET_DATA_DIR"),
        ("x: ${oc.env:'SEED'}", "SEED"),
        ("{name: SEED, x: '${oc.decode:${oc.env:${name}}}'}", "SEED"),
        ("{x: '${oc.env:MASTER_SEED}', hydra: {job: {env_copy: [MASTER_SEED]}}}", "MASTER_SEED"),
        ("x: ${oc.env:WORLD_SIZE}", "PET_NPROC_PER_NODE"),
        ("{x: '${hydra:launcher.nproc_per_node}', hydra: {launcher: {nproc_per_node: '${oc.env:N}'}}}", "N"),
    ],
)
def test_a_reference_counts_however_it_is_spelled(app, config, variable):
    app.write("return int(cfg.x)", config=config)
    for value in "12":
        app.run(resume=True, env={variable: value})
    assert sorted(app.values()) == [1, 2]


def test_where_a_job_runs_and_what_a_resolver_draws_do_not_count(app):
    references = ["oc.env:SLURM_JOB_ID", "oc.env:MASTER_PORT,0", "hydra:runtime.output_dir", "draw:", "now:%f"]
    app.write(
        "note()",
        top="OmegaConf.register_new_resolver('draw', time.time)",
        config=json.dumps({"x": [f"${{{reference}}}" for reference in references]}),
    ).run("+y=1", env={"SLURM_JOB_ID": "1"})
    app.sweep_dir = app.sweep_dir.rename(app.folder / "moved")
    output = app.run("+y=1", resume=True, nproc_per_node=2, env={"SLURM_JOB_ID": "2", "MASTER_PORT": "5"})
    assert len(app.notes()) == 1
    assert "its world size was 1 and would now be 2" in output


@pytest.mark.parametrize("batch", [2, 4])
def test_a_run_without_resume_replaces_the_earlier_one_even_if_it_is_cut_short(app, batch):
    task = "note(); VERSION == 'fixed' and JOB == 1 and wait_for('go'); return VERSION"
    overrides = "+x=range(4)", f"hydra.sweeper.max_batch_size={batch}"
    app.write(task, top="VERSION = 'buggy'").run(*overrides)
    run = app.write(task, top="VERSION = 'fixed'").start(*overrides, n_jobs=1)
    app.wait_for_notes(6)
    run.process.terminate()
    run.wait(143)
    app.touch("go")
    app.run(*overrides, resume=True)
    assert app.values() == ["fixed"] * 4


def test_a_job_whose_folder_is_gone_runs_again_unless_that_was_never_here(swept):
    path = next(swept.sweep_dir.glob(".ddp/jobs/1-*.json"))
    path.write_text(json.dumps({**json.loads(path.read_text()), "folder_seen": False}))
    for job in "01":
        shutil.rmtree(swept.sweep_dir / job)
    assert "Job 0 runs again, since its folder" in swept.run("x=1,2", resume=True)
    assert swept.facts("folder") == ["0"]


def test_records_say_how_a_job_ran_and_tables_where(swept):
    assert "folder" not in swept.status()
    swept.run("x=3,1,2", resume=True, nproc_per_node=2, env={"OMP_NUM_THREADS": "3"})
    assert re.search(r"0 +3 +0-2 +done.*\n +1 +1 +0 +done", swept.status())
    new = swept.records()[0]
    assert (new["world_size"], new["threads"], new["hosts"]) == (2, 3, [socket.gethostname()])
    assert new["versions"]["hydra-core"] == hydra.__version__ and {"python", "torch"} < new["versions"].keys()
