"""`hydra.sweeper`, checked, and the sampler and pruner that it names."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import optuna
from hydra.utils import get_method, instantiate
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app.master_config import objectives
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import parsers as p

_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "nsgaii": "NSGAIISampler", "cmaes": "CmaEsSampler"}
_PRUNERS = {
    "none": "NopPruner",
    "median": "MedianPruner",
    "successive_halving": "SuccessiveHalvingPruner",
    "hyperband": "HyperbandPruner",
}
_CHECKS = {
    "n_trials": p.whole(1),
    "n_jobs": p.either(p.whole(1), p.unset("auto", "-1")),
    "seed": p.whole(0, 2**32 - 1),
    "timeout_s": p.seconds(zero=False),
    "study_name": p.TEXT,
    "max_failure_rate": p.Parser("a number from 0 to 1", lambda value: _share(value)),
}


@dataclass(frozen=True)
class SearchSettings:
    direction: list[str]
    metric: list[str]
    params: dict[str, Any]
    n_trials: int
    n_jobs: int | None
    sampler: Any
    pruner: Any
    seed: int | None
    timeout_s: float | None
    storage: Any
    study_name: str | None
    max_failure_rate: float
    custom_search_space: Callable[[DictConfig, optuna.Trial], None] | None


def read_search_settings(config: DictConfig) -> SearchSettings:
    node, names = config.hydra.sweeper, [field.name for field in fields(SearchSettings)]
    for name in node:
        if name not in names and not name.startswith("_"):
            closest = difflib.get_close_matches(name, names, n=1, cutoff=0)[0]
            raise LauncherError(f"hydra.sweeper.{name} is not a setting. The closest is {closest}.")
    values: Any = {name: node[name] for name in names}
    values.update(
        {
            name: check.check(f"hydra.sweeper.{name}", values[name])
            for name, check in _CHECKS.items()
            if values[name] is not None or name in ("n_trials", "max_failure_rate")
        }
    )
    values["direction"], values["metric"] = directions, metrics = objectives(config)
    for direction in directions or [""]:
        p.word("minimize", "maximize").check("hydra.sweeper.direction", direction)
    if metrics and len(metrics) != len(directions):
        raise LauncherError(f"hydra.sweeper.metric names {len(metrics)} objective(s), and direction {len(directions)}.")
    # Unresolved, since `${...}` in a parameter is for each job to resolve.
    values["params"] = OmegaConf.to_container(node.params) if OmegaConf.is_dict(node.params) else {}
    values["custom_search_space"] = node.custom_search_space and get_method(node.custom_search_space)
    values["storage"] = instantiate(node.storage) if OmegaConf.is_dict(node.storage) else node.storage
    values["pruner"] = _build("pruner", _as_mapping("pruner", node.pruner or "none", _PRUNERS, "median"))
    if isinstance(values["pruner"], optuna.pruners.NopPruner):
        values["pruner"] = None
    elif len(metrics) != 1:
        raise LauncherError(
            "hydra.sweeper.pruner needs one objective, named in hydra.sweeper.metric, which the task gives to "
            "ddp_launcher.log_metrics as it trains."
        )
    values["sampler"] = _as_mapping("sampler", node.sampler or "tpe", _SAMPLERS, "tpe")
    return SearchSettings(**values)


def build_sampler(settings: SearchSettings, trials_before: int) -> Any:
    options = dict(settings.sampler)
    if (seed := options.pop("seed", None) if settings.seed is None else settings.seed) is not None:
        options["seed"] = (seed + trials_before) % 2**32  # or a resumed search would draw its first trials again
    if options["_target_"].endswith(".TPESampler"):
        options.setdefault("constant_liar", True)  # so that it draws away from the trials that are running
    return _build("sampler", options)


def _as_mapping(setting: str, value: Any, classes: dict[str, str], default: str) -> dict[str, Any]:
    options: Any = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_dict(value) else {}
    expected = p.Parser(f"{', '.join(classes)}, or a mapping with a _target_", p.word(*classes).parse)
    if OmegaConf.is_dict(value) and "_target_" not in options:  # an option has taken the place of the name
        raise LauncherError(
            f"hydra.sweeper.{setting}={options} names no class. A {setting} with options needs one, such as "
            f"+hydra.sweeper.{setting}._target_=optuna.{setting}s.{classes[default]}."
        )
    name = default if OmegaConf.is_dict(value) else expected.check(f"hydra.sweeper.{setting}", value)
    return {**options, "_target_": options.get("_target_") or f"optuna.{setting}s.{classes[name]}"}


def _build(setting: str, options: dict[str, Any]) -> Any:
    try:
        built = instantiate(options, _convert_="all")
    except Exception as error:
        raise LauncherError(f"hydra.sweeper.{setting} cannot be made: {error}") from None
    if not isinstance(built, optuna.samplers.BaseSampler | optuna.pruners.BasePruner):
        raise LauncherError(
            f"hydra.sweeper.{setting} gives no {setting} of Optuna's. For a grid, use Hydra's basic sweeper."
        )
    return built


def _share(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError
    return float(value)
