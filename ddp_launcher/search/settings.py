"""`hydra.sweeper`, checked, and the sampler and pruner that it names."""

import importlib.util
from dataclasses import fields
from typing import Any

import optuna
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.compat.hydra.whitelist import instantiate_allowing
from ddp_launcher.errors import LauncherError
from ddp_launcher.settings import parsers as p
from ddp_launcher.settings import search_space
from ddp_launcher.settings.objectives import objectives
from ddp_launcher.settings.schema import refuse_others
from ddp_launcher.settings.search import SearchSettings as SearchSettings

_OPTUNA_MODULES = ("optuna.samplers", "optuna.pruners", "optuna.storages")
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
    if values["objective"] in ("last", "best") and not metrics:
        raise LauncherError(
            f"hydra.sweeper.objective={values['objective']} needs hydra.sweeper.metric, the name of a value that the "
            "task gives to ddp_launcher.log_metrics."
        )
    values["params"], values["final_params"] = _as_overrides(node, "params"), _as_overrides(node, "final_params")
    if node.params is None and node.search_space is not None:  # with both, Hydra's sweeper takes `params` too
        values["params"] = search_space.as_overrides(node.search_space)
    values["custom_search_space"] = node.custom_search_space and get_method(node.custom_search_space)
    storage = node.storage
    values["storage"] = instantiate_allowing(_OPTUNA_MODULES, storage) if OmegaConf.is_dict(storage) else storage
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


def seed_of(settings: SearchSettings) -> int | None:
    return settings.sampler.get("seed") if settings.seed is None else settings.seed


def build_sampler(settings: SearchSettings, trials_before: int) -> Any:
    options = {name: value for name, value in settings.sampler.items() if name != "seed"}
    if (seed := seed_of(settings)) is not None:
        # With the same seed, a study that has trials already would draw them again. The grid and QMC samplers keep
        # their seed: it shuffles one fixed sequence, in which they go on from the number of trials.
        is_sequence = options["_target_"].endswith((".GridSampler", ".QMCSampler"))
        options["seed"] = seed if is_sequence else (seed + trials_before) % 2**32
    if options["_target_"].endswith(".CmaEsSampler") and importlib.util.find_spec("cmaes") is None:
        raise LauncherError("hydra.sweeper.sampler=cmaes needs a package that Optuna leaves out: pip install cmaes")
    if options["_target_"].endswith(".TPESampler"):
        options.setdefault("constant_liar", True)  # so that TPE avoids the values of running trials
    return _build("sampler", options)


def _as_overrides(node: DictConfig, setting: str) -> list[str]:
    """As Hydra's Optuna sweeper does, resolve `${...}` first, so that a reference may hold a whole sweep."""
    if node[setting] is None:
        return []
    if not OmegaConf.is_dict(node[setting]):
        raise LauncherError(
            f"hydra.sweeper.{setting}={node[setting]} is not valid. Use a mapping such as {{seed:'0,1'}}."
        )
    try:
        return [f"{key}={'null' if value is None else value}" for key, value in node[setting].items()]
    except OmegaConfBaseException as error:
        raise LauncherError(f"hydra.sweeper.{setting} cannot be resolved: {str(error).splitlines()[0]}") from None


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
        built = instantiate_allowing(_OPTUNA_MODULES, options, _convert_="all")
    except Exception as error:
        raise LauncherError(f"hydra.sweeper.{setting} cannot be made: {error}") from None
    if not isinstance(built, optuna.samplers.BaseSampler | optuna.pruners.BasePruner):
        raise LauncherError(
            f"hydra.sweeper.{setting} gives no {setting} of Optuna's. For a grid, use Hydra's basic sweeper."
        )
    return built
