"""No command costs a finished result: edits, moves, reruns and dry runs in real sweeps.

tests/unit/test_folder_histories.py has random sequences of them.
"""

import re
import resource
import shlex
import shutil
import subprocess

import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from harness import HYDRA_DDP

TRAIN = """
    folder = Path(cfg.get("out") or HydraConfig.get().runtime.output_dir)
    found = (folder / "last.pt").read_text() if (folder / "last.pt").exists() else None
    loaded = Path(cfg.init).read_text() if "init" in cfg else None
    (folder / "last.pt").write_text(f"{cfg.x} {os.getpid()}")
    note(x=cfg.x, found=found, loaded=loaded, hashed=hash("text"))
    if (HERE / "slow").exists():
        wait_for("never")
    return abs(cfg.x - 2) + cfg.get("seed", 0) / 1000 - BUG * cfg.x
"""
SEARCH = [
    *("hydra/sweeper=ddp_optuna", "x=interval(0,4)", "hydra.sweeper.n_trials=4", "hydra.sweeper.finalists=2"),
    *("hydra.sweeper.n_jobs=1", "+hydra.sweeper.final_params={seed:'100,101'}"),
]


@pytest.fixture
def app(app):
    return app.write(TRAIN, top="BUG = 0", config="{x: 0, seed: 0}")


def command(app, name, *words, code=0, folder=None, **options):
    return app.spawn([*HYDRA_DDP, name, folder or app.sweep_dir, *words], **options).wait(code).output


def run(app, *words, code=0):
    return app.spawn([*HYDRA_DDP, "run", "app.py", *words]).wait(code).output


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def interrupted(app, started):
    """Stops the command once its first job has begun."""
    app.touch("slow")
    app.forget_notes()
    running = app.spawn(started)
    app.wait_for_notes(1)
    running.process.terminate()
    running.wait(143)
    (app.folder / "slow").unlink()


def best(app):
    return [(row["job"], row["value"]) for row in load_results(app.sweep_dir) if row["best"]]


def test_a_new_key_is_named_and_ignore_keys_keeps_the_jobs_in_one_row_of_means(app):
    app.run("x=1,2", "seed=0,1", mean_over="seed")
    app.file("config.yaml", "{x: 0, seed: 0, loss: {smoothing: 0.0}}")
    before = files_in(app.sweep_dir)
    listed = command(app, "resume", "--dry-run")
    assert listed.count("differs from that of the earlier job") == 4 and "ignore_keys=[loss.smoothing]" in listed
    listed = command(app, "resume", "seed=0,1,2", "hydra.launcher.ignore_keys=[loss.smoothing]", "--dry-run")
    assert "2 would run, 4 stay and 0 be moved" in listed and files_in(app.sweep_dir) == before
    app.forget_notes()
    command(app, "resume", "seed=0,1,2", "hydra.launcher.ignore_keys=[loss.smoothing]")
    assert app.facts("job") == [4, 5]
    assert [row["n"] for row in load_results(app.sweep_dir, mean_over="seed")] == [3, 3]


def test_a_dry_run_lists_moves_and_trials_and_makes_no_folder(app):
    assert "8 would run" in app.run(*SEARCH, dry_run=True) and not app.sweep_dir.exists()
    app.run("x=1,2")
    before = files_in(app.sweep_dir)
    listed = app.spawn(app.run_command("--dry-run", "x=1,3")).wait().output
    assert "move  Job 1 (x=2) from 1 to earlier/1-" in listed and "2 would run, 0 stay and 1 be moved" in listed
    assert files_in(app.sweep_dir) == before


def test_a_confirmed_winner_and_its_models_outlast_runs_that_are_stopped(app):
    app.run(*SEARCH)
    winner, results = best(app), (app.sweep_dir / "optimization_results.yaml").read_text()
    models = {path.read_text() for path in app.sweep_dir.rglob("last.pt")}
    assert len(winner) == 2 and len(models) == 8
    interrupted(app, [*HYDRA_DDP, "resume", app.sweep_dir, "hydra.sweeper.n_trials=6"])
    assert (best(app), (app.sweep_dir / "optimization_results.yaml").read_text()) == (winner, results)
    interrupted(app, app.command(*SEARCH))
    assert (best(app), (app.sweep_dir / "optimization_results.yaml").read_text()) == (winner, results)
    assert "nothing is deleted" in command(app, "clean", "--keep", "7", "--yes", code=1)
    command(app, "clean", "--keep", "3", "--yes")
    left = {path.read_text() for path in app.sweep_dir.rglob("last.pt")}
    assert len(left & models) == 5 and len(left - models) == 2  # both finalists, the best trial, and the stopped jobs


def test_after_trials_are_replaced_no_winner_is_named_until_the_final_round_is_chosen_again(app):
    app.write(TRAIN, top="BUG = 5", config="{x: 0, seed: 0}").run(*SEARCH, "hydra.sweeper.seed=1")
    app.write(TRAIN, top="BUG = 0", config="{x: 0, seed: 0}")
    redo = shlex.split(re.search(r"To redo all such jobs: hydra-ddp (.*)", command(app, "resume"))[1])
    output = app.spawn([*HYDRA_DDP, *redo]).wait().output
    assert "trials have changed since the final round" in output and "the lead is real" not in output
    assert not best(app) and not (app.sweep_dir / "optimization_results.yaml").exists()
    command(app, "resume")
    trials = [row["x"] for row in load_results(app.sweep_dir) if row["seed"] == 0]
    chosen = OmegaConf.load(app.sweep_dir / "optimization_results.yaml").best_params.x
    assert chosen == min(trials, key=lambda x: abs(x - 2)) != max(trials)


def test_a_finalist_runs_again_if_only_its_trial_was_replaced(app):
    search = *SEARCH, "hydra.sweeper.finalists=4"
    app.write(TRAIN, top="BUG = 5", config="{x: 0, seed: 0}").run(*search)
    app.write(TRAIN, top="BUG = 0", config="{x: 0, seed: 0}")
    command(app, "rerun", *"0123", "--replace")
    app.forget_notes()
    command(app, "resume")
    assert app.facts("found") == [None] * 8 and min(value for _, value in best(app)) > 0


def test_a_search_without_a_ranked_trial_displaces_no_winner(app):
    app.run(*SEARCH)
    winner, results = best(app), (app.sweep_dir / "optimization_results.yaml").read_text()
    app.run(*SEARCH, "hydra.sweeper.metric=misspelt", code=1)
    assert (best(app), (app.sweep_dir / "optimization_results.yaml").read_text()) == (winner, results)


@pytest.mark.parametrize("how", ["start_method=warm", "start_method=spawn", "preload=[auto,early]"])
def test_a_record_lists_the_files_that_any_of_its_ranks_has_imported(app, how):
    for name in ("early", "late", "plot"):
        app.file(f"{name}.py", "")
    app.write("RANK and __import__('late')", top="import early").run(f"hydra.launcher.{how}", nproc_per_node=2)
    assert set(app.records()[0]["imports"]) - {"app.py"} == {"early.py", "late.py"}


def test_comments_and_files_that_no_rank_imports_are_not_code(app):
    app.file("plot.py", "COLOUR = 1").chmod(0o600)
    app.run("x=1", "seed=0", mean_over="seed")
    assert [path.stat().st_mode & 0o077 for path in app.sweep_dir.glob(".ddp/code/*.zip")] == [0]
    app.file("plot.py", "COLOUR = 2")
    app.write(TRAIN, top="BUG = (\n    0  # none\n)", config="{x: 0, seed: 0}")
    assert "code" not in command(app, "resume", "seed=0,1").replace(str(app.folder), "")
    assert [row["n"] for row in load_results(app.sweep_dir, mean_over="seed")] == [2]


@pytest.mark.parametrize("suspect_is", ["mended", "shared on purpose"])
def test_a_suspect_trial_withholds_the_winner_until_a_way_out_is_taken(app, suspect_is):
    task = """
        path = Path(HydraConfig.get().runtime.output_dir, "best") if (HERE / "mended").exists() else HERE / "best"
        note()
        JOB == 1 and wait_for("written0")
        path.write_text(str(JOB))
        touch(f"written{JOB}")
        wait_for("written1")
        return float(path.read_text())
    """
    search = "hydra/sweeper=ddp_optuna", "+x=interval(0,1)", "hydra.sweeper.n_trials=2"
    output = app.write(task).run(*search, n_jobs=2, code=1)
    assert app.statuses() == ["suspect", "done"] and app.values() == [1, 1] and str(app.folder / "best") in output
    assert not best(app) and not (app.sweep_dir / "optimization_results.yaml").exists()
    app.forget_notes()
    if suspect_is == "mended":
        app.touch("mended")
        command(app, "resume")
        assert (app.facts("job"), best(app)) == ([0], [(0, 0)])
    else:
        app.spawn([*HYDRA_DDP, *shlex.split(re.search(r"keeps their results: hydra-ddp (.*)", output)[1])]).wait()
        assert (app.notes(), app.statuses(), best(app)) == ([], ["done", "done"], [(0, 1)])


def test_a_plain_resume_does_not_accept_a_job_that_loads_the_same_checkpoint_again(app):
    task = """
        if not os.path.exists("last.pt"):
            torch.save({"optimizer": torch.optim.SGD([torch.ones(1)]).state_dict()}, "last.pt")
        torch.load("last.pt")
    """
    app.write(task, torch=True).run("+x=0,1", n_jobs=1, code=1)
    command(app, "resume", code=1)
    assert app.statuses() == ["done", "suspect"]


def test_a_rerun_writes_nothing_into_the_original_folder_and_has_its_hash_seed(app):
    run(app, "x=1", "+name=a", "+out=runs/${name}", "hydra.run.dir=${out}")
    original = (app.folder / "runs/a/last.pt").read_text()
    command(app, "rerun", "0", "+epochs=9", folder="runs/a")
    assert (app.folder / "runs/a/reruns/0-1/last.pt").exists() and len(set(app.facts("hashed"))) == 1
    app.write("Path('runs', cfg.name, 'last.pt').write_text('new')", config="x: 0")
    assert "leaves the original job's files alone" in command(app, "rerun", "0", folder="runs/a", code=1)
    assert (app.folder / "runs/a/last.pt").read_text() == original


def test_a_replaced_job_whose_config_names_its_folder_stays_in_its_mean(app):
    app.run("x=1", "seed=0,1", f"+out={app.sweep_dir}/${{seed}}")
    command(app, "rerun", "0", "--replace")
    assert [row["n"] for row in load_results(app.sweep_dir, mean_over="seed")] == [2]


def test_after_an_edit_a_job_whose_config_names_its_folder_finds_it_empty(app):
    run(app, "x=1", "+out=exp", "hydra.run.dir=${out}")
    command(app, "resume", "x=2", folder="exp")
    assert app.facts("found") == [None, None] and len(set(app.facts("hashed"))) == 1
    assert [path.read_text()[0] for path in sorted(app.folder.glob("exp*/**/last.pt"))] == ["2", "1"]


def test_a_job_whose_config_names_its_folder_never_writes_there_once_its_files_have_left(app):
    interrupted(app, [*HYDRA_DDP, "run", "app.py", "x=1", "+out=exp", "hydra.run.dir=${out}"])
    shutil.copytree(app.folder / "exp", app.folder / "copy")
    assert "the sweep has moved" in command(app, "resume", folder="copy", code=1)
    run(app, "x=2", "+out=exp", "hydra.run.dir=${out}")
    command(app, "resume", "x=1", folder="exp")
    assert app.facts("found") == [None] * 3
    assert sorted(path.read_text()[0] for path in app.folder.glob("exp*/**/last.pt")) == ["1", "1", "2"]


def test_a_renamed_folder_leaves_its_earlier_jobs_to_itself(app):
    for name in ("first", "second"):
        run(app, "x=1", "hydra.run.dir=exp"), run(app, "x=2", "hydra.run.dir=exp")
        (app.folder / "exp").rename(app.folder / name)
    assert len({path.read_text() for path in app.folder.rglob("last.pt")}) == 4


def test_once_all_jobs_of_a_stopped_run_have_started_a_resume_keeps_older_results(app):
    app.run("x=1")
    interrupted(app, app.command("x=2"))
    assert "0 would run, 1 stay" in command(app, "resume", "x=1", "--dry-run")


def test_a_rerun_cannot_replace_a_job_by_one_with_another_swept_value(app):
    app.run("x=1,2")
    assert "tells the sweep's jobs apart" in command(app, "rerun", "0", "x=4", "--replace", code=1)


def test_a_key_that_the_folders_name_leaves_out_keeps_the_checkpoint_there(app):
    job = "{config: {override_dirname: {exclude_keys: [workers]}}}"
    hydra = f"{{run: {{dir: 'runs/${{hydra.job.override_dirname}}'}}, job: {job}}}"
    app.file("config.yaml", f"{{x: 0, workers: 0, hydra: {hydra}}}")
    run(app, "x=1", "workers=2"), run(app, "x=1", "workers=4")
    assert sum(map(bool, app.facts("found"))) == 1 and not list(app.folder.glob("runs/*.earlier"))


def test_a_resume_puts_new_jobs_where_the_first_run_would_have(app):
    run(app, "x=0,1", "hydra.sweep.dir=runs/x${x}/${now:%H%M%S%f}", "hydra.sweep.subdir=seed${seed}")
    (first,) = app.folder.glob("runs/x0/*")
    command(app, "resume", "x=0,1,2", folder=first)
    command(app, "resume", "x=3", folder=first)
    expected = [app.folder / f"runs/x{x}" / first.name / "seed0/last.pt" for x in range(4)]
    assert sorted(app.folder.glob("runs/**/last.pt")) == expected and app.facts("x") == [0, 1, 2, 3]


def test_no_run_takes_a_named_input_or_a_folder_of_another_sweep(app):
    app.run("x=1,2")
    before = files_in(app.sweep_dir / "0")
    for init in (f"{app.sweep_dir}/0/last.pt", "${hydra:sweep.dir}/0/last.pt", "${hydra:sweep.dir}/1/last.pt"):
        assert "last.pt as input" in app.run("x=3,4", f"+init={init}", code=1)
    assert "belongs to the sweep" in run(app, "x=5", f"hydra.run.dir={app.sweep_dir}/0", code=1)
    assert (app.sweep_dir / "0/last.pt").read_bytes() == before[app.sweep_dir / "0/last.pt"][1]
    app.run("x=3,4", f"+init={app.sweep_dir}/0/last.pt", resume=True)
    assert [text[0] for text in app.facts("loaded") if text] == ["1", "1"]
    app.run("x=2", "+init=${hydra:sweep.dir}/0/last.pt", resume=True)
    command(app, "clean", "--keep", "2", "--sort", "value", "--yes")
    assert sorted(path.parent.name for path in app.sweep_dir.glob("*/last.pt")) == ["0", "1", "4"]


def test_a_job_whose_peer_fails_at_once_has_a_whole_config_for_its_rerun(app):
    top = "if RANK == 1 and not (HERE / 'mended').exists(): raise ValueError\nif RANK == 0: wait_for('mended')"
    app.write("note(x=cfg.x)", top=top, config="x: 0").run("x=1,2", nproc_per_node=2, code=1)
    assert len(list(app.sweep_dir.glob("?/.hydra/*.yaml"))) == 6
    app.touch("mended")
    command(app, "rerun", "--where", "status=failed")
    assert app.facts("x") == [1, 1, 2, 2]


def test_a_resume_asks_which_copy_of_the_project_is_meant(app):
    (project := app.folder / "project").mkdir()
    for name in ("app.py", "config.yaml"):
        shutil.move(app.folder / name, project)
    app.spawn([*HYDRA_DDP, "run", "app.py", "x=1,2", "hydra.sweep.dir=runs"], cwd=project).wait()
    copy = shutil.copytree(project, app.folder / "copy")
    output = command(app, "resume", "x=1,2,3", folder="runs", cwd=copy, code=1)
    assert "Which code is meant?" in output and len(app.notes()) == 2
    (project / "app.py").write_text("raise SystemExit(9)")
    app.spawn(["bash", "-c", output.partition("The copy: ")[2]]).wait()
    command(app, "resume", folder="runs", cwd=copy)
    assert app.facts("x") == [1, 2, 3] and not (project / "runs/2").exists()


def test_a_full_disk_gets_a_short_error_and_costs_no_file(app):
    app.run("x=1")
    before = (app.sweep_dir / "multirun.yaml").read_text()
    full = subprocess.run(
        [*HYDRA_DDP, "resume", app.sweep_dir, "x=1,2"],
        env=app.env,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert full.returncode == 1 and "Free some space" in full.stderr and "Traceback" not in full.stderr
    assert (app.sweep_dir / "multirun.yaml").read_text() == before


def test_a_password_is_in_neither_the_report_nor_the_sweeps_own_files(app):
    app.file("config.yaml", "{x: 0, db: {password: '${oc.env:DB_PASSWORD}'}}")
    digests = []
    for name in ("a", "b"):
        app.sweep_dir = app.folder / name
        app.run("x=1,2", "+api_key=key-in-override", env={"DB_PASSWORD": "hunter2"})
        digests.append(OmegaConf.load(app.sweep_dir / ".ddp/sweep.json").variable_digests.DB_PASSWORD)
    command(app, "report")
    assert "key-in-override" not in (app.sweep_dir / "report.html").read_text() and digests[0] != digests[1]
    assert "DB_PASSWORD (then set)" in command(app, "resume", code=1, env={"DB_PASSWORD": "other"})
    assert "reads DB_PASSWORD" in command(app, "rerun", "0", "--replace", code=1, env={"DB_PASSWORD": "other"})
    assert "2 of these jobs are done already" in command(app, "resume", env={"DB_PASSWORD": "hunter2"})


def test_a_kept_job_that_was_not_composed_still_gives_the_sweeper_its_config(app):
    guard = """
        from hydra._internal.hydra import Hydra
        multirun = Hydra.multirun
        Hydra.multirun = lambda *a, **k: note(configs=[each.cfg.x for each in multirun(*a, **k)[0]])
    """
    app.write("pass", config="x: 0", guard=guard)
    for _ in range(2):
        app.run("x=range(5)", resume=True)
    assert app.facts("configs") == [list(range(5))] * 2
