"""W&B and MLflow record one run for each job, and its end as they do under torchrun."""

import contextlib
import sqlite3
import struct
import sys
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from harness import App

BIN = Path(sys.executable).parent
OPTIONS = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # The system monitor can ask a cloud's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
}
END = """
if RANK == 0 and cfg.name == "bad":
    raise ValueError("diverged")
"""


def wandb_records(path):
    """A run file is a LevelDB log. These runs fit into its first block, so no record is split."""
    data, position = path.read_bytes(), 7
    assert data.startswith(b":W&B") and len(data) < 32768
    while position < len(data):
        _checksum, length, _kind = struct.unpack_from("<IHB", data, position)
        position += 7 + length
        yield Record.FromString(data[position - length : position])


def wandb_runs(folder):
    """Each run's name and exit code."""
    runs = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        records = list(wandb_records(path))
        *_, name = (record.run.display_name for record in records if record.HasField("run"))
        runs.append((name, *(record.exit.exit_code for record in records if record.HasField("exit"))))
    return sorted(runs)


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
    app.env = {name: text for name, text in app.env.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    app.env.update(OFFLINE, MLFLOW_TRACKING_URI=f"sqlite:///{app.folder}/mlflow.db")
    app.env.update({f"WANDB_{name}DIR": str(app.folder) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
    return app.write(task + END, top=f"import {library}", config="name: good", guard=guard)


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
