"""What each search of a sweep is made of. With `for_each` there is one for each combination of its keys, a cell."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.loader import load_before_sweep
from ddp_launcher.errors import LauncherError
from ddp_launcher.search.final_round import FinalRound
from ddp_launcher.search.overrides import as_text, each_value, merged
from ddp_launcher.search.own_config import OwnValues
from ddp_launcher.search.settings import SearchSettings, as_overrides, read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.settings.keys import is_seed, key_of
from ddp_launcher.settings.objectives import for_each

log = logging.getLogger(__name__)

_OF_THE_SPACE = ("params", "search_space", "custom_search_space")  # the settings in which cells may differ


@dataclass(frozen=True)
class CellSetup:
    name: tuple[str, ...]  # see `TrialInfo.cell`
    settings: SearchSettings
    space: SearchSpace
    final: FinalRound
    own_values: Any = None  # an `OwnValues`, for `sampler=prior`

    @property
    def title(self) -> str:
        """What begins a sentence about this cell."""
        return f"{' '.join(self.name)}: " if self.name else ""


def read_cells(
    config: DictConfig,
    arguments: Sequence[str],
    loader: ConfigLoader,
    mean_over: Sequence[str],
    check_count: Callable[[int], None],
    earlier: Iterable[Sequence[str]] = (),
) -> list[CellSetup]:
    """`check_count` gets the number of cells before any is composed.

    The values of the `earlier` cells join those that are typed, or an edit or a larger budget would miss those cells.
    """
    with hydra_state.current_job(config):
        keys = for_each(config)
        typed = merged(as_overrides(config.hydra.sweeper, "params", only=keys), arguments) if keys else []
    parts = list(dict.fromkeys(part for cell in earlier for part in cell))
    axes = [_values_of(key, typed, parts, loader) for key in keys]
    check_count(math.prod(map(len, axes)))
    cells = [_read_cell(config, arguments, dict(each), loader, mean_over) for each in itertools.product(*axes)]
    if not any(cell.space.has_draws for cell in cells):
        raise LauncherError(
            "The search has nothing to vary. Give a range such as 'lr=interval(0.001,0.1)' on the command line, "
            "or in hydra.sweeper.params."
        )
    for key in dict.fromkeys(key for cell in cells for key in cell.space.tuned if is_seed(key)):
        log.warning(
            f"The search tunes {key}, so its winner will be a lucky one. "
            f"To average each trial over these values instead, add hydra.launcher.mean_over={key}."
        )
    return cells


def _values_of(key: str, lines: Sequence[str], earlier: Sequence[str], loader: ConfigLoader) -> list[tuple[str, str]]:
    """Each value as a part of a cell's name, which does not depend on how it was typed, and as an override."""
    parse = OverridesParser.create(config_loader=loader).parse_override
    if (line := next((line for line in lines if key_of(line) == key and "=" in line), None)) is None:
        raise LauncherError(
            f"hydra.sweeper.for_each names {key}, for which the search has no values. "
            f"Give some, such as {key}=a,b, on the command line or in hydra.sweeper.params."
        )
    values = each_value(parse(line), "hydra.sweeper.for_each")
    kept = {part: line[: line.index(key)] + part for part in earlier if key_of(part) == key}  # with any leading +
    return list((kept | {f"{key}={as_text(parse(each).value(), strict=False)}": each for each in values}).items())


def _read_cell(
    main: DictConfig, arguments: Sequence[str], cell: dict[str, str], loader: ConfigLoader, mean_over: Sequence[str]
) -> CellSetup:
    """`cell` has the override for each part of the cell's name."""
    arguments = merged(arguments, cell.values()) if cell else arguments
    config = load_before_sweep(loader, main, arguments) if cell else main
    _refuse_other_settings(main, config, " ".join(cell))
    with hydra_state.current_job(config):
        settings = read_search_settings(config, functools.partial(load_before_sweep, loader, main, arguments))
    suggest_more = functools.partial(settings.custom_search_space, config) if settings.custom_search_space else None
    space = SearchSpace([*settings.params, *arguments], mean_over, suggest_more, loader)
    for key in set(mean_over) - space.keys.keys() - set(map(key_of, settings.final_params)):
        raise LauncherError(
            f"hydra.launcher.mean_over names {key}, for which the search has no values. "
            f"Give some, such as {key}=0,1,2, on the command line or in hydra.sweeper.params."
        )
    final = FinalRound(settings, space, functools.partial(OmegaConf.select, config, throw_on_resolution_failure=False))
    for key in set(map(key_of, cell)).intersection(map(key_of, settings.final_params)).difference(mean_over):
        raise LauncherError(
            f"hydra.sweeper.final_params sets {key}, and for_each names it too, so a cell's final round would leave "
            f"that cell. If it is a seed, add hydra.launcher.mean_over={key}. Otherwise leave it out of final_params."
        )
    own_values = OwnValues(functools.partial(load_before_sweep, loader, main, list(space.fixed.values())))
    return CellSetup(tuple(cell), settings, space, final, own_values)


def _refuse_other_settings(main: DictConfig, config: DictConfig, cell: str) -> None:
    shared: Any = OmegaConf.to_container(main.hydra.sweeper)
    own: Any = OmegaConf.to_container(config.hydra.sweeper)
    for name in own:
        if name not in _OF_THE_SPACE and repr(own[name]) != repr(shared.get(name)):
            raise LauncherError(
                f"The config of {cell} has hydra.sweeper.{name}={own[name]}, and the sweep has {shared.get(name)}. "
                "All cells are tuned alike, and only their spaces may differ. Set it on the command line, "
                "or in the primary config alone."
            )
