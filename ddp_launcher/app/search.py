"""Running `hydra/sweeper=ddp_optuna` in a sweep. Importing this module imports Optuna."""

import functools
import warnings
from collections.abc import Iterable, Sequence

import optuna
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.app.runner import Runner
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compose.checks import check_size
from ddp_launcher.compose.composer import resolve_settings
from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.search import preview
from ddp_launcher.search.cells import CellSetup, read_cells
from ddp_launcher.search.searches import Searches
from ddp_launcher.settings.schema import SweepSettings, read_settings
from ddp_launcher.store.table import can_win
from ddp_launcher.system.shortening import JobLabels


def run_search(runner: Runner, context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        cells = _plan_cells(runner.planner, context, config, arguments)
        searches = Searches(runner.sweep, cells, runner.plan, runner.composer.compose)
        fixed = [set(cell.space.fixed.values()) for cell in cells]
        shared = set.intersection(*fixed)
        choices = [line for cell in cells for line in (*cell.space.fixed.values(), *cell.space.choices)]
        labels = JobLabels([line for line in dict.fromkeys(choices) if line not in shared], shared=shared)
        OmegaConf.save(config, runner.sweep.folder.dir / "multirun.yaml")
        try:
            with runner.batch(searches.size, labels, searches.at_once, is_estimate=bool(cells[0].settings.budget_s)):
                searches.run()
        finally:
            searches.save_results()
        searches.raise_if_failed()


def preview_search(
    planner: Planner, context: HydraContext, config: DictConfig, arguments: Sequence[str]
) -> list[Planned]:
    return preview.preview(planner, _plan_cells(planner, context, config, arguments))


def draw_examples(context: HydraContext, config: DictConfig, arguments: Sequence[str]) -> list[list[str]]:
    return list(map(preview.draw_example, _read(context, config, arguments)))


def _read(
    context: HydraContext, config: DictConfig, arguments: Sequence[str], earlier: Iterable[Sequence[str]] = ()
) -> list[CellSetup]:
    with hydra_state.current_job(config):
        launcher = read_settings(SweepSettings, resolve_settings(config, ["mean_over", "max_jobs"]), {})
    check_count = functools.partial(check_size, max_jobs=launcher.max_jobs)
    return read_cells(config, arguments, context.config_loader, launcher.mean_over or (), check_count, earlier)


def _plan_cells(
    planner: Planner, context: HydraContext, config: DictConfig, arguments: Sequence[str]
) -> list[CellSetup]:
    earlier = (record.cell for record in planner.earlier.resumable_search() if can_win(record))
    cells = _read(context, config, arguments, earlier)
    lines = ((*cell.space.fixed.values(), *cell.space.choices, *cell.settings.final_params) for cell in cells)
    planner.expect_search(list(dict.fromkeys(line for each in lines for line in each)))
    return cells
