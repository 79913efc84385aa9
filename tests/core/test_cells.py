"""`hydra-ddp search --for-each`, with real configs and ranks."""

import re

import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from harness import HYDRA_DDP

TASK = """
    import ddp_launcher
    note(method=cfg.method, data=cfg.data)
    ddp_launcher.log_metrics({"loss": abs(cfg.get("lr", 0) - 0.3) + cfg.get("rank", 0) + cfg.seed / 1000}, step=0)
"""


@pytest.fixture
def paper(app):
    app.write(TASK, config="{defaults: [_self_, method: full], data: a, seed: 0}")
    for name, values in {"full": "lr: 0.5", "low_rank": "rank: 2", "frozen": "", "longer": "lr: 1"}.items():
        sweeper = {"full": "params: {lr: 'interval(0.1,1)'}", "low_rank": "params: {rank: '1,2'}", "longer": "seed: 9"}
        own = f"hydra: {{sweeper: {{{sweeper[name]}}}}}" if name in sweeper else ""
        app.file(f"method/{name}.yaml", f"# @package _global_\nmethod: {name}\n{values}\n{own}")

    def run(*words, code=0):
        return app.spawn([*HYDRA_DDP, *words]).wait(code).output

    return run


def test_each_method_tunes_its_own_keys_and_resume_rerun_and_clean_work(app, paper):
    options = ["--minimize", "loss", "--trials", 3, "--for-each", "method,data", "-o", app.sweep_dir]
    output = paper(
        "search",
        *options,
        "--confirm",
        "seed=8,9",
        "--finalists",
        1,
        app.script,
        "method=full,low_rank,frozen",
        "data=a",
    )
    cells = OmegaConf.load(app.sweep_dir / "optimization_results.yaml").cells
    assert [list(each.best_params) for each in cells] == [["lr"], ["rank"], []]
    trials = [record["trial"] for record in app.records() if record["trial"]["finalist"] is None]
    assert [each["params"] for each in trials[:3]] == [{"lr": 0.5}, {"rank": 2}, {}] and len(trials) == 3 + 2 + 1
    assert re.search(
        r"method=low_rank data=a: Tuning gained 1 \(95% interval .*\) over the config's own values \(jobs ", output
    ), output

    app.forget_notes()
    assert "is a new trial" in paper("resume", app.sweep_dir, "data='a',b", "--dry-run")
    paper("resume", app.sweep_dir, "method=low_rank", "data=b")  # the folder's other values stay in
    assert set(app.facts("data")) == {"b"} and set(app.facts("method")) == {"full", "low_rank", "frozen"}
    best = [row for row in load_results(app.sweep_dir) if row["best"]]
    assert len(best) == 6 * 2
    paper("rerun", app.sweep_dir, best[-1]["job"], "--replace")
    assert len(OmegaConf.load(app.sweep_dir / "optimization_results.yaml").cells) == 6
    assert ", ".join(f"job {row['job']}" for row in best) in paper("clean", app.sweep_dir, "--keep", 1)


@pytest.mark.parametrize(
    "words, message",
    [
        ("method=full,longer", "The config of method=longer has hydra.sweeper.seed=9"),
        ("lr=interval(0,1)", "for_each names method, for which the search has no values"),
        ("method=frozen", "nothing to vary"),
        ("method=full,frozen lr=interval(0,1)", "Could not override 'lr'"),
    ],
)
def test_a_bad_cell_is_refused_before_any_job_starts(app, paper, words, message):
    assert message in paper("search", "--minimize", "loss", "--for-each", "method", app.script, *words.split(), code=1)
    assert not app.notes()


def test_a_pruners_name_and_options_go_together_and_a_tuned_seed_is_named(app):
    task = "import ddp_launcher\nfor step in range(3): ddp_launcher.log_metrics({'loss': JOB}, step=step)"
    app.write(task, config="{seed: 0}")
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.metric=loss", "hydra.sweeper.n_jobs=1", "seed=0,1,2"]
    output = app.run(*search, "hydra.sweeper.pruner=median", "+hydra.sweeper.pruner.n_startup_trials=2")
    assert app.statuses() == ["done", "done", "pruned"] and "add hydra.launcher.mean_over=seed" in output
