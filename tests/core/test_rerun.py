"""`hydra-ddp rerun`"""

import pytest

from ddp_launcher import load_results
from harness import HYDRA_DDP


@pytest.mark.parametrize("form", ["command", "plugin"])
def test_rerun_has_the_jobs_config_size_and_threads(app, form):
    task = "note(seen=[dict(cfg), os.environ['WORLD_SIZE'], os.environ['OMP_NUM_THREADS'], JOB], folder=os.getcwd())"
    app.write(task, config="{x: 0, depth: 3}")
    overrides = "x=5,6", "hydra.job.chdir=true"
    command = app.run_command("", *overrides) if form == "command" else app.command(*overrides)
    app.spawn(command, {"PET_NPROC_PER_NODE": "2", "OMP_NUM_THREADS": "3"}).wait()
    before = app.records()
    app.forget_notes()
    app.file("config.yaml", "{x: 0, depth: 4, new: 1}")
    app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "1"], cwd="/").wait()
    assert app.facts("seen") == [[{"x": 6, "depth": 3}, "2", "3", 1]] * 2
    assert app.facts("folder") == [str(app.sweep_dir / "reruns/1-1")] * 2
    assert app.records() == before
    assert "No job 7 has run" in app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "7"]).wait(1).output


def test_rerun_never_writes_into_the_original_folder(app):
    config = "{out: exp, run: '${hydra:run.dir}', hydra: {run: {dir: '${out}'}}}"
    app.write("for folder in (cfg.out, cfg.run): Path(folder, 'model').write_text(str(os.getpid()))", config=config)
    app.spawn([*HYDRA_DDP, "run", app.script]).wait()
    original = (app.folder / "exp/model").read_text()
    app.spawn([*HYDRA_DDP, "rerun", "exp", "0"]).wait()
    assert (app.folder / "exp/model").read_text() == original != (app.folder / "exp/reruns/0-1/model").read_text()


def test_rerun_says_that_a_resolver_may_answer_differently(app):
    app.write("pass", top="OmegaConf.register_new_resolver('draw', time.time)", config="seed: ${draw:}").run()
    assert "calls the resolver draw" in app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "0"]).wait().output


def test_rerun_finds_the_config_in_the_sweeps_output_subdir(app):
    app.write("note(x=cfg.x)", config="x: 1").run("hydra.output_subdir=saved")
    app.file("config.yaml", "x: 2")
    app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "0"]).wait()
    assert app.facts("x") == [1, 1]


def test_jobs_that_would_share_a_folder_get_one_each_or_none_starts(app):
    sweep = "+x=1,2", "+model=a,b", "hydra.sweep.subdir=${model}"
    output = app.write("note()").run(*sweep, f"+out={app.sweep_dir}/${{model}}", code=1)
    assert "Jobs 0 and 2 would write over each other's files" in output and not app.notes()
    for _ in range(2):
        app.run(*sweep, n_jobs=1)
        assert [record["folder"] for record in app.records()] == ["a", "b", "a-2", "b-2"]


@pytest.mark.parametrize("form", ["command", "plugin"])
def test_after_an_edit_a_resume_names_the_file_and_rerun_redoes_jobs_with_either_code(app, form):
    app.file("model.py", "VERSION = 'buggy'")
    app.write(
        "note(); assert cfg.x != 2 or cfg.mended; return (model.VERSION, cfg.x)", top="import model", config="mended: 0"
    )

    def sweep(code=0):
        overrides, options = ["+x=0,1,2"], {"resume": True}
        command = (
            app.run_command("", *overrides, **options) if form == "command" else app.command(*overrides, **options)
        )
        return app.spawn(command).wait(code).output

    def rerun(*words, code=0):
        return app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, *words]).wait(code).output

    def values():
        return [row["value"] for row in load_results(app.sweep_dir)]

    assert "nothing to resume" in sweep(code=1)
    app.file("model.py", "VERSION = 'fixed code'")
    old_code = app.records()[0]["code"]
    assert (
        f"Changed: model.py. To redo all such jobs: hydra-ddp rerun {app.sweep_dir} --where code={old_code}" in sweep(1)
    )
    rerun("0", "--saved-code")
    assert load_results(app.sweep_dir / "reruns/0-1")[0]["value"] == ["buggy", 0]
    assert "Job 2 keeps its earlier result" in rerun("--replace", "1", "2", code=1)
    assert values() == [["buggy", 0], ["fixed code", 1], None]
    rerun("--where", "status=failed", "--replace", "mended=1")
    app.forget_notes()
    assert "3 jobs: 3 done" in sweep() and not app.notes()
    assert values() == [["buggy", 0], ["fixed code", 1], ["fixed code", 2]]
    assert app.records()[2]["overrides"] == ["+x=2", "mended=1"] and (app.sweep_dir / "2/failure.txt").exists()


def test_a_search_takes_a_replaced_result_as_its_own_and_still_resumes_after_clean(app):
    task = "note(); Path(HydraConfig.get().runtime.output_dir, 'model').touch(); return cfg.bonus or JOB + 1"
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=3", "+x=interval(0,1)"]
    app.write(task, config="bonus: 0").run(*search)
    output = app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "2", "bonus=-1", "--replace"]).wait().output
    assert output.endswith(app.status()) and "Best among the 3 jobs" in output and "1 more that later runs" in output
    assert not any(row["best"] for row in load_results(app.sweep_dir / "reruns/2-1"))
    assert [row["best"] for row in load_results(app.sweep_dir)] == [False, False, True]
    assert "best_value: -1" in (app.sweep_dir / "optimization_results.yaml").read_text()
    app.spawn([*HYDRA_DDP, "clean", app.sweep_dir, "--keep", "1", "--yes"]).wait()
    assert list(app.sweep_dir.glob("**/model")) == [app.sweep_dir / "reruns/2-1/model"]
    app.forget_notes()
    app.run(*search, "hydra.sweeper.n_trials=4", resume=True)
    assert app.facts("job") == [3] and "best_value: -1" in (app.sweep_dir / "optimization_results.yaml").read_text()
