"""`hydra.sweeper`, checked, and the sampler and pruner that it names."""

from dataclasses import fields
from typing import Any

import optuna
from hydra.utils import get_method, instantiate
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import parsers as p
from ddp_launcher.settings.objectives import objectives
from ddp_launcher.settings.schema import refuse_others
from ddp_launcher.settings.search import SearchSettings as SearchSettings

_SAMPLERS = {"tpe": "TPESampler", "random": "RandomSampler", "nsgaii": "NSGAIISampler", "cmaes": "CmaEsSampler"}
_PRUNERS = {
    "none": "NopPruner",
    "median": "MedianPruner",
    "successive_halving": "SuccessiveHalvingPruner",
    "hyperband": "HyperbandPruner",
}


def read_search_settings(config: DictConfig) -> SearchSettings:
    node = config.hydra.sweeper
    refuse_others("hydra.sweeper", node, [field.name for field in fields(SearchSettings)])
    values: dict[str, Any] = {}
    for field in fields(SearchSettings):
        if node[field.name] is not None or field.default is not None:  # null is valid only where it is the default
            values[field.name] = field.metadata["parser"].check(f"hydra.sweeper.{field.name}", node[field.name])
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
        options.setdefault("constant_liar", True)  # so that TPE avoids the values of running trials
    return _build("sampler", options)


def _as_mapping(setting: str, value: Any, classes: dict[str, str], default: str) -> dict[str, Any]:
    options: Any = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_dict(value) else {}
    expected = p.Parser(f"{', '.join(classes)}, or a mapping with a _target_", p.word(*classes).parse)
    if OmegaConf.is_dict(value) and "_target_" not in options:  # such as `+hydra.sweeper.pruner.n_startup_trials=2`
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
