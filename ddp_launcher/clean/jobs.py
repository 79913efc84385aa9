"""The jobs that keep their files: the best, those that a resume would run, and those that the best do not outrank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.means import Means, average, choose_groups, own_keys
from ddp_launcher.results.objective import objective_of, saved_curves, winner_among
from ddp_launcher.results.rows import Results, Row, SweepJobs, is_number, tabulate
from ddp_launcher.results.selection import View, choose_jobs, sorted_by
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.store.table import of_last_run

_Config = Sequence[Row]  # one job, or the repeats of one config


@dataclass(frozen=True)
class Choice:
    best: list[JobRecord]
    spared: dict[JobRecord, str]  # with the reason


def choose_jobs_to_keep(sweep: SweepJobs, keep: int, sort: str | None, descending: bool) -> Choice:
    results = tabulate([sweep], with_superseded=True)
    if sort:
        _check_sort(results, sort, descending)
    elif lack := _why_unranked(sweep, results):
        raise LauncherError(
            f"The best jobs in {sweep.dir} are unknown, since {lack}. Add --sort KEY if lower is better, "
            f"or --sort KEY --descending. Its results are: {', '.join([*results.outputs, 'seconds'])}."
        )
    means = average(results, over, every_job=True) if (over := own_keys(results)) else None
    configs: list[_Config] = [group.rows for group in means.groups] if means else [[row] for row in results.rows]
    ranked = _by_column(results, means, sort, descending) if sort else _by_objective(sweep, results, means)
    best: set[JobRecord] = set()
    outranked: set[JobRecord] = set()
    finished = []
    for winner in sweep.winners:  # jobs are compared within their cell only
        own_configs, own_ranked = (
            [rows for rows in each if rows[0].record.cell == winner.cell] for each in (configs, ranked)
        )
        candidates = [rows for rows in own_ranked if not rows[0].is_superseded and (sort or rows[0].competes)]
        count = keep
        if not sort:
            candidates.sort(key=lambda rows: not rows[0].record.is_final_run)  # a final round decides
            count = max(keep, len(winner.best)) if keep else 0  # no job on a Pareto front is better than another
        finished.append(len(candidates))
        if len(candidates) >= count:
            best |= {row.record for rows in candidates[:count] for row in rows}
            outranked |= _outranked(candidates, count, own_ranked, own_configs, sort)
        # The metric's column has last values, and the winner may have won by its best one.
        winning = winner.best if keep and sort in sweep.info.metrics else []
        outranked -= {record for each in winning for record in each.records}
    if max(finished) < keep:
        place = f"any cell of {sweep.dir}" if sweep.info.for_each else sweep.dir
        raise LauncherError(
            f"--keep {keep}, and only {max(finished)} in {place} finished with a result, so nothing is deleted."
        )
    replaced = {
        earlier for row in results.rows if row.record.status is JobStatus.DONE for earlier in row.record.replaces
    }
    spared, to_run = {}, _jobs_to_run(sweep, [row.record for row in results.rows if row.record.id not in replaced])
    for rows in configs:
        for record in (row.record for row in rows if row.record not in best and row.record.id not in replaced):
            if record in to_run:
                spared[record] = "a resume may run it again"
            elif any(row.record in to_run for row in rows):
                spared[record] = "its config has an unfinished repeat, and may turn out to be the best"
            elif record not in outranked:
                spared[record] = "the best jobs are not known to be better"
    return Choice(sorted(best, key=lambda record: record.job), spared)


def _outranked(
    candidates: list[_Config], count: int, ranked: list[_Config], configs: list[_Config], sort: str | None
) -> set[JobRecord]:
    """The jobs that are known to be behind the first `count` candidates."""
    kept = {rows[0].record for rows in candidates[:count]}
    last_kept = max((place for place, rows in enumerate(ranked) if rows[0].record in kept), default=-1)
    # These have no place in the ranking, and are behind any job that has one.
    lost = [rows for rows in configs if candidates and any(_has_lost(row, sort) for row in rows)]
    behind = (row for rows in (*candidates[count:], *ranked[last_kept + 1 :], *lost) for row in rows)
    # An earlier search's final round may have trained longer, and has no luck in it. A trial cannot beat that.
    is_confirmed = all(record.is_final_run for record in kept)
    return {row.record for row in behind if is_confirmed or row.competes or not row.record.is_final_run}


def _jobs_to_run(sweep: SweepJobs, records: list[JobRecord]) -> set[JobRecord]:
    """Those that a resume, or the sweep that is running now, may run."""
    earlier, of_live_run = EarlierRuns(sweep.dir, resume=True), set(of_last_run(records))

    def may_run(record: JobRecord) -> bool:
        is_retried = record.status is JobStatus.SUSPECT or (record.is_final_run and record.status is JobStatus.FAILED)
        is_repeated = not record.trial and record.run < earlier.fresh_run
        return (
            is_retried or is_repeated or not earlier.has_ended(record) or (sweep.is_live and record not in of_live_run)
        )

    return set(filter(may_run, records))


def _has_lost(row: Row, sort: str | None) -> bool:
    """Whether any job with a result is better than this one."""
    if row.record.status in (JobStatus.PRUNED, JobStatus.FAILED):
        return True
    columns = [sort] if sort else row.sweep.info.metrics or ["value"]
    return any(is_number(value := row.get(name)) and math.isnan(value) for name in columns)


def _by_column(results: Results, means: Means | None, sort: str, descending: bool) -> list[_Config]:
    """The finished configs that have a value there, from the best down."""
    view = View(sort=sort, descending=descending)
    if means:
        # `choose_groups` would put the configs that do not compete last, and their values count here.
        groups = sorted_by(choose_groups(means, view), sort, descending)
        found = [(group.rows, group.get(sort)) for group in groups if group.is_complete]
    else:
        found = [([row], row.get(sort)) for row in choose_jobs(results, view) if row.record.status is JobStatus.DONE]
    return [rows for rows, value in found if value is not None and value == value]


def _by_objective(sweep: SweepJobs, results: Results, means: Means | None) -> list[_Config]:
    """The finished configs that have this sweep's objective, from the best down."""
    goals = {run: read_info(sweep.dir, run) for run in {row.record.run for row in results.rows}}
    own = {
        run
        for run, goal in goals.items()
        if (goal.metrics, goal.directions) == (sweep.info.metrics, sweep.info.directions)
    }
    configs = [group.rows for group in means.groups if group.is_complete] if means else [[row] for row in results.rows]
    by_first = {rows[0].record: rows for rows in configs if rows[0].competes or rows[0].record.run in own}
    winner = winner_among(
        ([row.record for row in rows] for rows in by_first.values()), sweep.info, saved_curves(sweep.dir)
    )
    front = [each.records[0] for own in sweep.winners for each in own.best if len(sweep.info.directions) > 1]
    order = dict.fromkeys([*front, *(each.records[0] for each in winner.ranked if not each.is_pruned)])
    return [by_first[record] for record in order if record in by_first]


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
    has_ranking = any(winner.best or winner.is_final for winner in sweep.winners)
    for row in results.unranked():
        objective = objective_of(row.record, sweep.info, saved_curves(sweep.dir))
        if objective.is_ambiguous or not has_ranking:
            return f"job {row.record.job} has no objective: {objective.problem}"
    return next((winner.withheld for winner in sweep.winners if winner.withheld), "")
