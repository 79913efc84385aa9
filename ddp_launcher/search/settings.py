"""`hydra.sweeper`, checked, and the sampler and pruner that it names."""

import importlib.util
import zlib
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any, cast

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.utils import get_method
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.compat.hydra.whitelist import instantiate_allowing
from ddp_launcher.errors import LauncherError
from ddp_launcher.search.prior import PriorSampler
from ddp_launcher.settings import parsers as p
from ddp_launcher.settings import search_space
from ddp_launcher.settings.keys import key_of
from ddp_launcher.settings.objectives import objectives
from ddp_launcher.settings.schema import refuse_others
from ddp_launcher.settings.search import DEFAULT_TRIALS
from ddp_launcher.settings.search import SearchSettings as SearchSettings

_ALLOWED_MODULES = ("optuna.samplers", "optuna.pruners", "optuna.storages", "ddp_launcher.search.halving")
_PRIOR = f"{PriorSampler.__module__}.{PriorSampler.__name__}"
_SAMPLERS = {
    "tpe": "optuna.samplers.TPESampler",
    "prior": _PRIOR,
    "random": "optuna.samplers.RandomSampler",
    "nsgaii": "optuna.samplers.NSGAIISampler",
    "cmaes": "optuna.samplers.CmaEsSampler",
}
_PRUNERS = {
    "none": "optuna.pruners.NopPruner",
    "halving": "ddp_launcher.search.halving.HalvingPruner",
    "median": "optuna.pruners.MedianPruner",
    "successive_halving": "optuna.pruners.SuccessiveHalvingPruner",
    "hyperband": "optuna.pruners.HyperbandPruner",
}

ComposeWithout = Callable[[Callable[[str], bool]], DictConfig]  # the config without the overrides that a test picks


def read_search_settings(config: DictConfig, compose_without: ComposeWithout | None = None) -> SearchSettings:
    node = config.hydra.sweeper
    refuse_others("hydra.sweeper", node, [field.name for field in fields(SearchSettings)])
    values: dict[str, Any] = {}
    for field in fields(SearchSettings):
        if node[field.name] is not None or field.default is not None:  # null is valid only where it is the default
            values[field.name] = field.metadata["parser"].check(f"hydra.sweeper.{field.name}", node[field.name])
    if not values.keys() & {"n_trials", "budget_s"}:
        values["n_trials"] = DEFAULT_TRIALS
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
    values["params"], values["final_params"] = as_overrides(node, "params"), as_overrides(node, "final_params")
    if node.params is None and node.search_space is not None:  # with both, Hydra's sweeper takes `params` too
        values["params"] = search_space.as_overrides(node.search_space)
    values["custom_search_space"] = node.custom_search_space and get_method(node.custom_search_space)
    storage = node.storage
    values["storage"] = instantiate_allowing(_ALLOWED_MODULES, storage) if OmegaConf.is_dict(storage) else storage
    values["pruner"] = _build("pruner", _as_mapping(config, "pruner", _PRUNERS, "median", compose_without))
    if isinstance(values["pruner"], optuna.pruners.NopPruner):
        values["pruner"] = None
    elif len(metrics) != 1:
        raise LauncherError(
            "hydra.sweeper.pruner needs one objective, named in hydra.sweeper.metric, which the task gives to "
            "ddp_launcher.log_metrics as it trains."
        )
    values["sampler"] = _as_mapping(config, "sampler", _SAMPLERS, "tpe", compose_without)
    return SearchSettings(**values)


def seed_of(settings: SearchSettings) -> int | None:
    return settings.sampler.get("seed") if settings.seed is None else settings.seed


def has_prior(settings: SearchSettings) -> bool:
    return bool(settings.sampler["_target_"] == _PRIOR)


def build_sampler(
    settings: SearchSettings,
    trials_before: int,
    cell: Collection[str] = (),
    own_values: Any = None,
    foreign: Collection[int] = (),
) -> Any:
    """The last two are for `PriorSampler`."""
    options = {name: value for name, value in settings.sampler.items() if name != "seed"}
    if (seed := seed_of(settings)) is not None:
        # Cells that drew alike would share their luck, and a search for each seed is there to measure that luck.
        seed = (seed + zlib.crc32(" ".join(cell).encode())) % 2**32
        # With the same seed, a study that has trials already would draw them again. The grid and QMC samplers keep
        # their seed: it shuffles one fixed sequence, in which they go on from the number of trials.
        is_sequence = options["_target_"].endswith((".GridSampler", ".QMCSampler"))
        options["seed"] = seed if is_sequence else (seed + trials_before) % 2**32
    if options["_target_"].endswith(".CmaEsSampler") and importlib.util.find_spec("cmaes") is None:
        raise LauncherError("hydra.sweeper.sampler=cmaes needs a package that Optuna leaves out: pip install cmaes")
    if options["_target_"].endswith(".TPESampler"):
        options.setdefault("constant_liar", True)  # so that TPE avoids the values of running trials
    if has_prior(settings):
        if others := options.keys() - {"_target_", "seed"}:
            raise LauncherError(f"hydra.sweeper.sampler=prior has no option {min(others)}. Leave it out.")
        return PriorSampler({} if own_values is None else own_values, options.get("seed"), foreign)
    return _build("sampler", options)


def as_overrides(node: DictConfig, setting: str, only: Collection[str] | None = None) -> list[str]:
    """As Hydra's Optuna sweeper does, resolve `${...}` first, so that a reference may hold a whole sweep."""
    if node[setting] is None:
        return []
    if not OmegaConf.is_dict(node[setting]):
        raise LauncherError(
            f"hydra.sweeper.{setting}={node[setting]} is not valid. Use a mapping such as {{seed:'0,1'}}."
        )
    try:
        values = {key: node[setting][key] for key in node[setting] if only is None or key_of(str(key)) in only}
        return [f"{key}={'null' if value is None else value}" for key, value in values.items()]
    except OmegaConfBaseException as error:
        raise LauncherError(f"hydra.sweeper.{setting} cannot be resolved: {str(error).splitlines()[0]}") from None


def _as_mapping(
    config: DictConfig, setting: str, classes: dict[str, str], default: str, compose_without: ComposeWithout | None
) -> dict[str, Any]:
    """A sampler or a pruner, with its `_target_`. The first of `classes` is for a setting that is null."""
    value, prefix = config.hydra.sweeper[setting] or next(iter(classes)), f"hydra.sweeper.{setting}."

    def is_option(line: str) -> bool:
        return key_of(line).startswith(prefix)

    # Of `pruner=median +pruner.n_startup_trials=2`, Hydra keeps only what comes last: the name, or the options.
    typed = OverridesParser.create().parse_overrides(list(filter(is_option, config.hydra.overrides.hydra)))
    name, options = value, {each.key_or_group.removeprefix(prefix): each.value() for each in typed}
    if OmegaConf.is_dict(value):
        name, options = default, dict(cast(Any, OmegaConf.to_container(value, resolve=True)))
        if "_target_" not in options:
            name = compose_without(is_option).hydra.sweeper[setting] if typed and compose_without else None
            if not isinstance(name, str) or name == "none":
                raise LauncherError(
                    f"hydra.sweeper.{setting}={options} names no class. A {setting} with options needs one, such as "
                    f"hydra.sweeper.{setting}={default}, or +hydra.sweeper.{setting}._target_={classes[default]}."
                )
    expected = p.Parser(f"{', '.join(classes)}, or a mapping with a _target_", p.word(*classes).parse)
    return {**options, "_target_": options.get("_target_") or classes[expected.check(prefix[:-1], name)]}


def _build(setting: str, options: dict[str, Any]) -> Any:
    try:
        built = instantiate_allowing(_ALLOWED_MODULES, options, _convert_="all")
    except Exception as error:
        raise LauncherError(f"hydra.sweeper.{setting} cannot be made: {error}") from None
    if not isinstance(built, optuna.samplers.BaseSampler | optuna.pruners.BasePruner):
        raise LauncherError(
            f"hydra.sweeper.{setting} gives no {setting} of Optuna's. For a grid, use Hydra's basic sweeper."
        )
    return built
