"""For the tests of frameworks and trackers: keeping them offline, reading their files, and pruning a trial."""

import struct

from wandb.proto.wandb_internal_pb2 import Record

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
PRUNER = """
    import optuna
    from hydra.utils import instantiate

    class SecondTrial(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1 and len(trial.intermediate_values) == 2
"""
SEARCH = ["hydra/sweeper=ddp_optuna", "+x=interval(0,1)", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]
SEARCH += ["hydra.sweeper.pruner={_target_:__main__.SecondTrial}"]


def go_offline(app):
    app.env = {name: text for name, text in app.env.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    app.env.update(OFFLINE, MLFLOW_TRACKING_URI=f"sqlite:///{app.folder}/mlflow.db")
    app.env.update({f"WANDB_{name}DIR": str(app.folder) for name in ("", "CACHE_", "CONFIG_", "DATA_")})
    return app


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
