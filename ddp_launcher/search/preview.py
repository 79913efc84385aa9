"""Jobs of a search that are only checked or listed. New trials get example values, and no storage is opened."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.search.budget import Budget
from ddp_launcher.search.cells import CellSetup
from ddp_launcher.search.earlier import EarlierSearch, JobNumbers
from ddp_launcher.search.final_round import runs_to_repeat
from ddp_launcher.search.resume import jobs_to_retry
from ddp_launcher.search.study import Study
from ddp_launcher.store.sweep_info import read_info


def draw_example(cell: CellSetup) -> list[str]:
    """The overrides of one drawn trial. If the search has a final round, they include `final_params`."""
    draw = _study(cell, "example").draw(0)
    return cell.final.overrides(draw[1] if draw else [])


def preview(planner: Planner, cells: Sequence[CellSetup]) -> list[Planned]:
    """For `hydra.launcher.dry_run`."""
    numbers = JobNumbers(planner.earlier)
    searches = [(cell, EarlierSearch(planner.earlier, cell.space, cell.name)) for cell in cells]
    earlier = [planned for each in searches for planned in _earlier_jobs(planner, *each)]
    new = [planned for each in searches for planned in _new_jobs(planner, numbers, *each)]
    return sorted(earlier, key=lambda planned: planned.job.num) + new


def _earlier_jobs(planner: Planner, cell: CellSetup, earlier: EarlierSearch) -> Iterator[Planned]:
    retried = jobs_to_retry(planner.earlier, earlier, read_info(planner.earlier.dir))
    retried |= runs_to_repeat(planner.earlier, earlier)
    trials = {each.trial.jobs[0]: each.trial for each in earlier.trials}
    for trial in trials.values():
        for repeat, num in enumerate(trial.jobs):
            yield planner.plan(cell.space.overrides(trial.drawn, repeat), num, trial.info, must_run=num in retried)
    for record in earlier.final_runs:
        if (info := record.trial) and info.final_runs == cell.final.runs and info.finalist in trials:
            overrides = cell.final.overrides(trials[info.finalist].drawn, record.job - info.first_job)
            yield planner.plan(overrides, record.job, info, must_run=record.job in retried)


def _new_jobs(planner: Planner, numbers: JobNumbers, cell: CellSetup, earlier: EarlierSearch) -> Iterator[Planned]:
    study, drawn_before = _study(cell, numbers.search_id), len(earlier.trials)
    examples = []
    for _ in range(Budget(cell.settings, drawn_before, earlier.records).draws_left(())):
        if (draw := study.draw(numbers.next)) is None or (drawn_before and not cell.space.has_draws):
            break
        examples.append(draw)
        for repeat, num in enumerate(numbers.take(len(cell.space.repeats))):
            planned = planner.plan(cell.space.overrides(draw[1], repeat), num, draw[2])
            yield replace(planned.with_job(overrides=list(cell.name)), remark="is a new trial")
    finalists = [(drawn, info) for _, drawn, info in examples]
    finalists += [(each.trial.drawn, each.trial.info) for each in earlier.trials]
    for drawn, info in [] if earlier.final_runs else finalists[: cell.settings.finalists]:
        for run, num in enumerate(numbers.take(len(cell.final.runs))):
            planned = planner.plan(cell.final.overrides(drawn, run), num, info)
            yield replace(planned.with_job(overrides=list(cell.name)), remark="is a finalist")


def _study(cell: CellSetup, search_id: str) -> Study:
    return Study(replace(cell.settings, storage=None), cell.space, search_id, cell.name, cell.own_values)
