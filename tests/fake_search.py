"""A real search on `fake_sweep`."""

import dataclasses
import warnings

import optuna
import pytest
import sqlalchemy
from omegaconf import OmegaConf

from ddp_launcher.search.cells import CellSetup
from ddp_launcher.search.final_round import FinalRound
from ddp_launcher.search.goal import continue_goal
from ddp_launcher.search.searches import Searches
from ddp_launcher.search.settings import read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.settings.configs import DDPOptunaSweeperConf
from ddp_launcher.store.records import read_sweep
from ddp_launcher.store.sweep_info import SweepInfo
from ddp_launcher.store.table import make_table
from fake_sweep import fake_sweep

X = "+x=interval(0,1)"
PRUNER = {"_target_": "optuna.pruners.ThresholdPruner", "upper": 5}
RESUME = {"resume": True}

IS_STORAGE_BROKEN = optuna.__version__ < "3" and sqlalchemy.__version__ >= "2"
needs_storage = pytest.mark.skipif(IS_STORAGE_BROKEN, reason="this Optuna does not work with SQLAlchemy 2")


def read_settings(**values):
    sweeper = {**dataclasses.asdict(DDPOptunaSweeperConf()), "sampler": "random", **values}
    del sweeper["defaults"]
    return read_search_settings(
        OmegaConf.create({"choices": "choice(1,2)", "hydra": {"sweeper": sweeper, "overrides": {"hydra": []}}})
    )


def search(sweep_dir, task, space=X, launcher=None, on_draw=None, on_compose=None, cells=((),), own=None, **values):
    """`task` gets the job's number, its x, and its seed and method if it has them. Returns the first draw's study."""
    studies = []

    def note_draw(trial):
        studies.append(trial.study)
        on_draw and on_draw(trial, sweep)

    def numbered(config, folder):
        seed = [int(config["seed"])] if "seed" in config else []
        method = [config["method"]] if "method" in config else []
        return task(int(folder.rpartition("/")[2].partition("-")[0]), float(config["x"]), *seed, *method)

    with fake_sweep(sweep_dir, numbered, **(launcher or {})) as sweep, warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        settings, mean_over = read_settings(**values), list(sweep.settings.mean_over or ())
        goal = {"directions": settings.direction, "metrics": settings.metric, "objective": settings.objective}
        goal["for_each"] = [line.partition("=")[0] for line in cells[0]]
        sweep.folder.info = continue_goal(SweepInfo(**goal, mean_over=mean_over), sweep.folder.earlier)
        sweep.configs.on_compose = on_compose or sweep.configs.on_compose
        lines, setups = [*settings.params, *([space] if isinstance(space, str) else space)], []
        for cell in cells:
            settings, its_space = read_settings(**values), SearchSpace([*lines, *cell], mean_over, note_draw)
            setups.append(CellSetup(cell, settings, its_space, FinalRound(settings, its_space, {"seed": 0}.get), own))
        running = Searches(sweep, setups, sweep.planner.plan, sweep.configs.compose)
        running.run()
        running.save_results()
        running.raise_if_failed()
    return studies[0] if studies else None


def returns_x(num, x):
    yield from ()
    return x


def states(study):
    return [trial.state.name for trial in study.trials]


def statuses(sweep_dir):
    return [record.status for record in make_table(read_sweep(sweep_dir)).jobs]


def results(sweep_dir):
    return OmegaConf.load(sweep_dir / "optimization_results.yaml")
