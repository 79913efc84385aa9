"""hydra/sweeper=ddp_optuna. It runs on the newest Optuna here, and on 2.10 with the frameworks' tests."""

import json
import re

import optuna
import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from harness import most_at_once, wait_until

OURS = "hydra/sweeper=ddp_optuna"
X = "+x=interval(0,1)"
LOG = "from ddp_launcher import log_metrics\n"


def sweeper(**values):
    return [OURS, *(f"hydra.sweeper.{name}={value}" for name, value in values.items())]


def results(app):
    return OmegaConf.to_container(OmegaConf.load(app.sweep_dir / "optimization_results.yaml"))


def test_a_config_for_hydras_sweeper_moves_over(app):
    for name in ("small", "large"):
        app.file(f"model/{name}.yaml", f"name: {name}")
    config = """
        defaults: [_self_, model: small, override hydra/sweeper: ddp_optuna, override hydra/sweeper/sampler: tpe]
        lr: 1
        depth: 0
        half: 0
        fixed: 0
        text: ""
        hydra:
          sweeper:
            _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
            storage: null
            sampler: {seed: 1}
            direction: maximize
            n_trials: 16
            n_jobs: 1
            max_failure_rate: 0.0
            params:
              lr: tag(log, interval(0.001, 0.1))
              depth: range(2, 8, 2)
              half: range(0, 1, 0.5)
              fixed: interval(0, 1)
              text: choice("a, b", c\\ d)
    """
    app.write("note(cfg=OmegaConf.to_container(cfg)); return cfg.lr", config=config)
    app.run("model=glob(*)", "fixed=9", "+count=int(interval(1,3))")
    seen = {key: {json.dumps(cfg[key]) for cfg in app.facts("cfg")} for key in app.facts("cfg")[0]}
    assert seen["depth"] == {"2", "4", "6"} and seen["half"] == {"0.0", "0.5"} and seen["count"] == {"1", "2", "3"}
    assert seen["text"] == {'"a, b"', '"c d"'} and seen["fixed"] == {"9"} and len(seen["model"]) == 2
    assert all(0.001 <= value <= 0.1 for value in app.values())
    assert sum(value < 0.01 for value in app.values()[:10]) >= 3  # on a linear scale, one of ten would be
    assert results(app)["best_value"] == results(app)["best_params"]["lr"] == max(app.values())


@pytest.mark.parametrize("has_storage", [False, True])
def test_resume_after_a_kill(app, has_storage):
    if has_storage and optuna.__version__ < "3":
        pytest.skip("this Optuna does not work with today's SQLAlchemy")
    top = """
        import optuna
        from ddp_launcher import log_metrics
        class Noting(optuna.pruners.BasePruner):
            def prune(self, study, trial):
                note(trials=[[t.state.name, len(t.intermediate_values)] for t in study.trials if t.state.is_finished()])
                return trial.user_attrs["job"] == 1
    """
    task = """
        note(x=cfg.x, folder=os.path.basename(HydraConfig.get().runtime.output_dir))
        assert JOB != 2
        log_metrics({"loss": cfg.x}, 0)
        JOB == 3 and (touch("waiting"), wait_for("go"))
        log_metrics({"loss": cfg.x}, 1)
    """
    storage = f"sqlite:///{app.folder}/study.db"
    options = {"metric": "loss", "pruner": "{_target_:__main__.Noting}", "seed": 0, "study_name": "named"}
    options.update({"storage": storage} if has_storage else {})
    run = app.write(task, top=top).start(*sweeper(n_trials=5, **options), X, n_jobs=1)
    wait_until(lambda: (app.folder / "waiting").exists() and app.statuses() == ["done", "pruned", "failed", "running"])
    run.process.kill()
    app.assert_nothing_left()
    app.touch("go")
    app.run(*sweeper(n_trials=6, **options), X, n_jobs=1, resume=True)
    assert app.statuses() == ["done", "pruned", "failed", "done", "done", "done"]
    assert app.facts("folder") == list("0123345") and len(set(app.facts("x"))) == 6
    assert app.facts("trials")[-1] == [["COMPLETE", 2], ["PRUNED", 1], ["FAIL", 0], *[["COMPLETE", 2]] * 2]
    assert results(app)["best_value"] == min(note["x"] for note in app.notes("x") if note["job"] not in (1, 2))
    if has_storage:
        assert optuna.load_study(study_name="named", storage=storage).best_value == results(app)["best_value"]
        assert "config has changed" in app.run(*sweeper(**options), X, "+new=1", resume=True, code=1)
        assert "has the direction minimize" in app.run(*sweeper(direction="maximize", **options), X, code=1)
    info = (app.sweep_dir / ".ddp/sweep.json").read_text()
    assert "Use the same space" in app.run(*sweeper(**options), "+x=interval(0,2)", resume=True, code=1)
    assert (app.sweep_dir / ".ddp/sweep.json").read_text() == info


def test_a_resume_keeps_what_was_logged_before_a_kill_and_heeds_n_jobs(app):
    task = """
        if (HERE / "killed").exists():
            note(begin=True); time.sleep(0.3); note(end=True)
        else:
            log_metrics({"loss": JOB}); note(); wait_for("never")
    """
    run = app.write(task, top=LOG).start(*sweeper(n_trials=2, metric="loss"), X, n_jobs=2)
    app.wait_for_notes(2)
    run.process.kill()
    app.assert_nothing_left()
    app.forget_notes()
    app.touch("killed")
    app.run(*sweeper(n_trials=2, metric="loss", n_jobs=1), X, n_jobs=2, resume=True)
    assert results(app)["best_value"] == 0 and most_at_once(app) == 1


def test_a_pruner_that_hears_nothing_says_so_and_a_long_list_hides_no_returned_value(app):
    app.write("return {'curve': [0.5] * 2000, 'loss': 3}")
    assert "never logged loss as it trained" in app.run(*sweeper(n_trials=1, metric="loss", pruner="median"), X)
    assert load_results(app.sweep_dir)[0]["loss"] == 3


def test_ranks_leave_together_after_rank_0_has_paused(app):
    task = """
        dist.init_process_group("gloo")
        try:
            for step in range(3):
                (RANK, step) == (0, JOB) and time.sleep(2.5)
                log_metrics({"loss": step}, step)
                dist.all_reduce(torch.tensor(1000))
        finally:
            dist.all_reduce(total := torch.tensor(1))
            note(total=int(total))
    """
    pruner = "{_target_:optuna.pruners.ThresholdPruner,upper:0.5}"
    app.write(task, top=LOG, torch=True)
    app.run(*sweeper(n_trials=2, metric="loss", pruner=pruner), X, nproc_per_node=2, n_jobs=2, code=1)
    assert app.statuses() == ["pruned"] * 2 and app.facts("total") == [2] * 4


def test_repeats_a_final_round_and_an_edit_to_one_config_group(app):
    for name in ("small", "large"):
        app.file(f"model/{name}.yaml", "size: 1")
    config = """
        defaults: [_self_, model: small]
        seed: 0
        models: choice(small, large)
    """
    top = "def draw(cfg, trial): trial.suggest_categorical('+text', ['1'])"
    app.write("note(text=cfg.text); return cfg.model.size + cfg.seed", top=top, config=config)
    grid = "{_target_:optuna.samplers.GridSampler,search_space:{model:[small,large]}}"
    search = sweeper(finalists=1, custom_search_space="__main__.draw")
    search += [f"++hydra.sweeper.sampler={grid}", "+hydra.sweeper.params={model:'${models}'}", "seed=0,1"]
    final = "+hydra.sweeper.final_params={seed:'10,11'}"
    typo = final.replace("seed", "sead")
    assert "Could not override 'sead'" in app.run(*search, typo, mean_over="seed", code=1) and not app.notes()
    app.run(*search, final, mean_over="seed")
    assert app.facts("text") == ["1"] * 6 and results(app)["best_value"] == 11.5
    loser = {"small": "large", "large": "small"}[results(app)["best_params"]["model"]]
    app.file(f"model/{loser}.yaml", "size: 0")
    output = app.run(*search, final, mean_over="seed", resume=True)
    assert len(app.notes()) == 10 and results(app)["best_params"]["model"] == loser
    assert "jobs 6-7, with the lowest mean value, 10.5" in output


def test_a_search_with_nothing_to_vary_or_no_result_fails(app):
    assert "nothing to vary" in app.write("note()").run(OURS, "+x=1", code=1) and not app.notes()
    assert "No trial of the search has given a result" in app.run(*sweeper(n_trials=2), X, code=1)


def test_another_launcher(app):
    output = app.spawn(app.write("note()").command(OURS, X, launcher="basic")).wait(1).output
    assert re.search("needs hydra/launcher=ddp", output) and "Traceback" not in output
