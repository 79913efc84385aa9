"""Running `hydra/sweeper=ddp_optuna` in a sweep. Importing this module imports Optuna."""

import functools
import warnings
from collections.abc import Sequence

import optuna
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app.runner import Runner
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import LauncherError
from ddp_launcher.search.search import Search
from ddp_launcher.search.settings import SearchSettings, build_sampler, read_search_settings
from ddp_launcher.search.space import SearchSpace


def run_search(runner: Runner, context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        settings, space = _read(context, config, arguments)
        suggest_more = functools.partial(settings.custom_search_space, config) if settings.custom_search_space else None
        search = Search(runner.sweep, settings, space, runner.make_job, suggest_more)
        OmegaConf.save(config, runner.sweep.folder.dir / "multirun.yaml")
        try:
            with runner.batch(search.size, at_once=settings.n_jobs):
                search.run()
        finally:
            search.save_results()
        search.raise_if_failed()


def draw_example(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> list[str]:
    """The overrides of one trial."""
    settings, space = _read(context, config, arguments)
    trial = optuna.create_study(sampler=build_sampler(settings, 0)).ask()
    space.suggest(trial)
    return space.overrides(trial.params)


def _read(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> tuple[SearchSettings, SearchSpace]:
    with hydra_state.current_job(config):
        settings = read_search_settings(config)
    lines = [*(f"{key}={text}" for key, text in settings.params.items()), *arguments]
    space = SearchSpace(lines, context.config_loader)
    if not (space.lines or settings.custom_search_space):
        raise LauncherError(
            "The search has nothing to vary. Give a range such as 'lr=interval(0.001,0.1)' on the command line, "
            "or in hydra.sweeper.params."
        )
    return settings, space
