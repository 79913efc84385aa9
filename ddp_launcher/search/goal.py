"""What a resumed search optimises: once a trial has a result, its metric and direction must not change."""

from dataclasses import replace

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.results.objective import objective_of, saved_curves
from ddp_launcher.store.sweep_info import SweepInfo, read_info


def continue_goal(info: SweepInfo, runs: EarlierRuns) -> SweepInfo:
    """The info that this run of `ddp_optuna` saves. Call it while the earlier run's info is still on disk."""
    earlier, before = runs.resumable_search(), read_info(runs.dir)
    if not (earlier and before.directions):
        return info
    _refuse_change("launcher.mean_over", before.mean_over, info.mean_over)
    _refuse_change("sweeper.for_each", before.for_each, info.for_each)
    # Without a result, nothing has steered the sampler or the pruner, and a misspelt metric may be put right.
    ended = (record for record in earlier if record.has_result)
    if any(objective_of(record, before, saved_curves(runs.dir)).values for record in ended):
        _refuse_change("sweeper.metric", before.metrics, info.metrics)
        _refuse_change("sweeper.direction", before.directions, info.directions)
    return replace(info, objective=before.objective) if info.objective == "auto" else info


def _refuse_change(setting: str, before: list[str], now: list[str]) -> None:
    if before != now:
        raise LauncherError(
            f"hydra.launcher.resume=true continues a search with hydra.{setting}={','.join(before) or 'null'}, "
            f"and this one has {','.join(now) or 'null'}. Use the same value, or another hydra.sweep.dir."
        )
