"""Opening the Optuna study, and saving its best trials."""

import logging
from pathlib import Path
from typing import Any

import optuna
from omegaconf import OmegaConf

from ddp_launcher.errors import LauncherError
from ddp_launcher.search.settings import SearchSettings, build_sampler
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.store.aside import EARLIER

log = logging.getLogger(__name__)

_RESULTS_FILE = "optimization_results.yaml"


def open_study(settings: SearchSettings, default_name: str, trials_before: int) -> optuna.Study:
    sampler = build_sampler(settings, trials_before)
    try:
        study = optuna.create_study(
            study_name=settings.study_name or default_name,
            storage=settings.storage,
            sampler=sampler,
            pruner=settings.pruner,
            directions=settings.direction,  # type: ignore[arg-type]
            load_if_exists=True,
        )
    except Exception as error:  # the message leaves out the URL, which may hold a password
        raise LauncherError(
            f"hydra.sweeper.storage cannot be opened: {error}. Use a database's URL, such as sqlite:///study.db."
        ) from None
    if (stored := [direction.name.lower() for direction in study.directions]) != settings.direction:
        raise LauncherError(
            f"The study {study.study_name} in hydra.sweeper.storage has the direction {','.join(stored)}. "
            "Use that hydra.sweeper.direction, or another study_name."
        )
    return study


def has_result(study: optuna.Study) -> bool:
    return bool(study.get_trials(deepcopy=False, states=(optuna.trial.TrialState.COMPLETE,)))


def move_old_results_aside(sweep_dir: Path, run: int) -> None:
    if (old := sweep_dir / _RESULTS_FILE).exists():
        (sweep_dir / EARLIER).mkdir(exist_ok=True)
        old.rename(sweep_dir / EARLIER / f"before-run-{run}-{_RESULTS_FILE}")


def save_results(study: optuna.Study, search_id: str, space: SearchSpace, sweep_dir: Path) -> None:
    """In the form that Hydra's Optuna sweeper uses."""
    results: dict[str, Any] = {"name": "optuna"}
    if len(study.directions) == 1:
        best = study.best_trial
        results.update(best_params=best.params, best_value=best.value)
        own = f"job {best.user_attrs['job']}" if best.user_attrs.get("search") == search_id else "an earlier study's"
        log.info(f"Best trial: {own}, with {best.value:g}: {' '.join(space.overrides(best.params))}")
    else:
        results["solutions"] = [{"params": best.params, "values": best.values} for best in study.best_trials]
    OmegaConf.save(OmegaConf.create(results), sweep_dir / _RESULTS_FILE)
