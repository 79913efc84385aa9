"""`hydra-ddp rerun`"""

import pytest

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


def test_jobs_that_share_a_folder_draw_a_warning_and_cannot_run_again(app):
    output = app.write("pass").run("+x=1,2", "+model=a,b", "hydra.sweep.subdir=${model}", n_jobs=1)
    assert output.count("share the folder") == 1 and f"Jobs 0 and 2 share the folder {app.sweep_dir}/a," in output
    assert "shares its folder with job 2" in app.spawn([*HYDRA_DDP, "rerun", app.sweep_dir, "0"]).wait(1).output
