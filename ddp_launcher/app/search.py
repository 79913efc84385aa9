"""Running `hydra/sweeper=ddp_optuna` in a sweep. Importing this module imports Optuna."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import replace

import optuna
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app.runner import Runner
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compose.composer import resolve_settings
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.search.final_round import FinalRound
from ddp_launcher.search.preview import preview
from ddp_launcher.search.search import Search
from ddp_launcher.search.settings import SearchSettings, read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.settings.keys import key_of
from ddp_launcher.settings.schema import SweepSettings, read_settings
from ddp_launcher.system.shortening import JobLabels


def run_search(runner: Runner, context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        settings, space, final = _read(context, config, arguments)
        runner.planner.expect_search([*space.fixed.values(), *space.choices, *settings.final_params])
        search = Search(runner.sweep, settings, space, final, runner.plan, runner.composer.compose)
        labels = JobLabels(space.choices, shared=set(space.fixed.values()))
        OmegaConf.save(config, runner.sweep.folder.dir / "multirun.yaml")
        try:
            with runner.batch(search.size, labels, at_once=settings.n_jobs and settings.n_jobs * len(space.repeats)):
                search.run()
        finally:
            search.save_results()
        search.raise_if_failed()


def preview_search(
    planner: Planner, context: HydraContext, config: DictConfig, arguments: Sequence[str]
) -> list[Planned]:
    settings, space, final = _read(context, config, arguments)
    planner.expect_search([*space.fixed.values(), *space.choices, *settings.final_params])
    return list(preview(planner, settings, space, final))


def draw_example(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> list[str]:
    """The overrides of one drawn trial. If the search has a final round, they include `final_params`."""
    settings, space, final = _read(context, config, arguments)
    draw = Study(replace(settings, storage=None), space, "example").draw(0)
    return final.overrides(draw[1] if draw else [])


def _read(
    context: HydraContext, config: DictConfig, arguments: Sequence[str]
) -> tuple[SearchSettings, SearchSpace, FinalRound]:
    with hydra_state.current_job(config):
        settings = read_search_settings(config)
        mean_over = read_settings(SweepSettings, resolve_settings(config, ["mean_over"]), {}).mean_over or ()
    suggest_more = functools.partial(settings.custom_search_space, config) if settings.custom_search_space else None
    space = SearchSpace([*settings.params, *arguments], mean_over, suggest_more, context.config_loader)
    for key in set(mean_over) - space.keys.keys() - set(map(key_of, settings.final_params)):
        raise LauncherError(
            f"hydra.launcher.mean_over names {key}, for which the search has no values. "
            f"Give some, such as {key}=0,1,2, on the command line or in hydra.sweeper.params."
        )
    default_of = functools.partial(OmegaConf.select, config, throw_on_resolution_failure=False)
    return settings, space, FinalRound(settings, space, default_of)
