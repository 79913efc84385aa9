"""W&B and MLflow record one run for each job, and its end as they do under torchrun."""

import contextlib
import sqlite3
import sys
from pathlib import Path

import pytest

from harness import App
from tracking import go_offline, wandb_runs

BIN = Path(sys.executable).parent
OPTIONS = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
END = """
if RANK == 0 and cfg.name == "bad":
    raise ValueError("diverged")
"""


def mlflow_runs(folder):
    with contextlib.closing(sqlite3.connect(folder / "mlflow.db")) as database:
        return sorted(database.execute("select name, status from runs where lifecycle_stage = 'active'"))


TASKS = {
    "wandb": """
if RANK == 0:
    wandb.init(name=cfg.name).log({"loss": 1})
""",
    "wandb_with": """
if RANK == 0:
    with wandb.init(name=cfg.name) as run:
        run.log({"loss": 1})
        assert cfg.name != "bad"
""",
    "mlflow": """
if RANK == 0:
    mlflow.start_run(run_name=cfg.name)
    mlflow.log_metric("loss", 1)
""",
    "mlflow_with": """
if RANK == 0:
    with mlflow.start_run(run_name=cfg.name):
        mlflow.log_metric("loss", 1)
        assert cfg.name != "bad"
""",
}
READERS = {"wandb": wandb_runs, "mlflow": mlflow_runs}


def prepare(app, library, task, guard=""):
    return go_offline(app).write(task + END, top=f"import {library}", config="name: good", guard=guard)


def under_torchrun(folder, library, task, guard=""):
    app = prepare(App(folder), library, task, guard)
    for name, code in (("good", 0), ("bad", 1)):
        app.spawn([BIN / "torchrun", *OPTIONS, app.script, f"name={name}"]).wait(code)
    app.assert_nothing_left()
    runs = READERS[library](folder)
    assert [name for name, _ in runs] == ["bad", "good"]
    return runs


def sweep(app, form):
    if form == "plugin":
        app.run("name=good,bad", nproc_per_node=2, n_jobs=1, code=1)
    else:
        overrides = ["name=good,bad", f"hydra.sweep.dir={app.sweep_dir}", "hydra.launcher.n_jobs=1"]
        app.spawn([BIN / "hydra-ddp", "run", *OPTIONS, app.script, *overrides]).wait(1)
    assert app.statuses() == ["done", "failed"]


@pytest.mark.parametrize("name", TASKS)
def test_a_run_that_the_task_starts(app, tmp_path_factory, name):
    library = name.removesuffix("_with")
    expected = under_torchrun(tmp_path_factory.mktemp("torchrun"), library, TASKS[name])
    # Outside a `with` block, MLflow itself ends every run as finished.
    assert (expected[0][1] != expected[1][1]) == (name != "mlflow"), expected
    plugin = App(tmp_path_factory.mktemp("plugin"))
    for form, each in {"plugin": plugin, "run": app}.items():
        sweep(prepare(each, library, TASKS[name]), form)
        each.assert_nothing_left()
        assert READERS[library](each.folder) == expected, form


@pytest.mark.parametrize(
    "library, start, rename",
    [
        ("wandb", "wandb.init()", "wandb.run.name = cfg.name"),
        ("mlflow", "mlflow.start_run()", "mlflow.set_tag('mlflow.runName', cfg.name)"),
    ],
    ids=["wandb", "mlflow"],
)
def test_a_run_that_is_started_under_the_guard(app, tmp_path_factory, library, start, rename):
    task, guard = f"if RANK == 0:\n    {rename}\n", f"if RANK == 0:\n    {start}\n"
    expected = under_torchrun(tmp_path_factory.mktemp("torchrun"), library, task, guard)
    sweep(prepare(app, library, task, guard), "run")
    assert READERS[library](app.folder) == expected
