"""The jobs of a search, for `hydra.launcher.dry_run`. New trials get example values, and no storage is opened."""

from collections.abc import Iterator
from dataclasses import replace

from ddp_launcher.history.plan import Planned, Planner
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.search.earlier import EarlierSearch
from ddp_launcher.search.final_round import FinalRound, runs_before_their_trial
from ddp_launcher.search.resume import jobs_to_retry
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.store.sweep_info import read_info


def preview(planner: Planner, settings: SearchSettings, space: SearchSpace, final: FinalRound) -> Iterator[Planned]:
    earlier, count = EarlierSearch(planner.earlier, space), len(space.repeats)
    retried = jobs_to_retry(planner.earlier, earlier, read_info(planner.earlier.dir))
    trials = {each.trial.jobs[0]: each.trial for each in earlier.trials}
    for trial in trials.values():
        for repeat, num in enumerate(trial.jobs):
            yield planner.plan(space.overrides(trial.drawn, repeat), num, trial.info, must_run=num in retried)
    stale = runs_before_their_trial(earlier)
    for record in earlier.final_runs:
        if (info := record.trial) and info.final_runs == final.runs and info.finalist in trials:
            overrides = final.overrides(trials[info.finalist].drawn, record.job - info.first_job)
            yield planner.plan(
                overrides, record.job, info, must_run=record in stale or record.status is JobStatus.FAILED
            )
    study = Study(replace(settings, storage=None), space, earlier.search_id)
    new_trials = max(0, settings.n_trials - len(trials))
    new_finalists = 0 if earlier.final_runs else min(settings.finalists, settings.n_trials)
    num = earlier.next_job
    for is_finalist in [False] * new_trials + [True] * new_finalists:
        if (draw := study.draw(num)) is None:
            return
        _, drawn, info = draw
        for index in range(len(final.runs) if is_finalist else count):
            overrides = final.overrides(drawn, index) if is_finalist else space.overrides(drawn, index)
            planned = planner.plan(overrides, num, info).with_job(overrides=[])
            yield replace(planned, remark="is a finalist" if is_finalist else "is a new trial")
            num += 1
