"""What `load_results`, `rerun` and `clean` ask of a folder."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.means import average, choose_groups, own_keys
from ddp_launcher.results.objective import is_final_run, objective_of, rank, saved_curves
from ddp_launcher.results.rows import Results, SweepJobs, is_number, tabulate
from ddp_launcher.results.selection import View, choose_jobs
from ddp_launcher.store.records import JobRecord


def load_results(
    sweep_dir: Path, *, is_live: bool, mean_over: Sequence[str] = (), every_job: bool = False, unpickle: bool = False
) -> list[dict[str, Any]]:
    sweep = SweepJobs.read(sweep_dir, is_live=is_live)
    results = tabulate([sweep], with_superseded=every_job, unpickle=unpickle)
    for note in sweep.damage:
        warnings.warn(note, stacklevel=3)  # the caller of `ddp_launcher.load_results`
    if mean_over:
        means = average(results, mean_over, every_job=every_job)
        columns, rows = means.columns, [group.cells for group in means.groups]
    else:
        columns, rows = results.columns, [row.cells for row in results.rows]
    return [{name: cells.get(name) for name in columns} for cells in rows]


def matching_records(sweep_dir: Path, conditions: Sequence[str], *, is_live: bool) -> list[JobRecord]:
    """The jobs of the folder's table for which each KEY=VALUE holds."""
    results = tabulate([SweepJobs.read(sweep_dir, is_live=is_live)])
    return [row.record for row in choose_jobs(results, View(where=conditions))]


def best_first(
    sweep_dir: Path, *, is_live: bool, sort: str | None = None, descending: bool = False
) -> list[list[JobRecord]]:
    """All jobs of the folder's table, each alone or, if the sweep has repeats, with the others of its config.

    Finalists come before trials. Pruned and failed jobs, and jobs without a value, come last.
    """
    sweep = SweepJobs.read(sweep_dir, is_live=is_live)
    results = tabulate([sweep])
    if sort:
        _check_sort(results, sort, descending)
    elif lack := _why_unranked(sweep, results):
        raise LauncherError(
            f"The best jobs in {sweep_dir} are unknown, since {lack}. Add --sort KEY if lower is better, "
            f"or --sort KEY --descending. Its results are: {', '.join([*results.outputs, 'seconds'])}."
        )
    means = average(results, over, every_job=True) if (over := own_keys(results)) else None
    view = View(sort=sort, descending=descending)
    # Only ddp_optuna ranks repeats together. Under any other sweeper, one lucky seed must not carry its config.
    if means and (sort or not any(row.record.trial for row in results.rows)):
        return [[row.record for row in group.rows] for group in choose_groups(means, view)]
    if sort:
        rows = choose_jobs(results, view)
        return [[row.record] for row in sorted(rows, key=lambda row: row.record.status != JobStatus.DONE)]
    trials = [row.record for row in results.rows if row.competes and not is_final_run(row.record)]
    ranked = [*sweep.winner.best, *sweep.winner.ranked, *rank(trials, sweep.info, saved_curves(sweep_dir))]
    order = list(dict.fromkeys(id(record) for candidate in ranked for record in candidate.records))
    places = {record: place for place, record in enumerate(order)}
    groups = [group.rows for group in means.groups] if means else [[row] for row in results.rows]
    groups.sort(key=lambda rows: min(places.get(id(row.record), len(places)) for row in rows))
    return [[row.record for row in rows] for rows in groups]


def _check_sort(results: Results, sort: str, descending: bool) -> None:
    goal = results.goal
    names = zip(results.objective_names, results.objectives, goal.directions, strict=True)
    maximized = {each for name, column, direction in names if direction == "maximize" for each in (name, column)}
    if goal.directions == ["maximize"] and goal.objective not in ("last", "best"):
        maximized.add("value")
    if sort in maximized and not descending:
        raise LauncherError(f"--sort {sort} puts the lowest first, and the sweep maximizes it. Add --descending.")
    if sort in results.outputs and not any(is_number(row.get(sort)) for row in results.rows):
        raise LauncherError(f"--sort {sort}: no job has a number there, so the best jobs are unknown.")


def _why_unranked(sweep: SweepJobs, results: Results) -> str:
    """Empty if the sweep's own objective says which jobs are the best."""
    if not sweep.info.directions:
        return "the sweep has no direction"
    for row in results.unranked():
        objective = objective_of(row.record, sweep.info, saved_curves(sweep.dir))
        if objective.is_ambiguous or not (sweep.winner.best or sweep.winner.is_final):
            return f"job {row.record.job} has no objective: {objective.problem}"
    return ""
