"""Putting an earlier run's trials back into the sweep and the study, in the order in which they were drawn."""

from typing import Protocol

from optuna.trial import TrialState

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.plan import Planned
from ddp_launcher.history.replacing import is_rerun
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import best_first, objective_of, saved_curves
from ddp_launcher.search.earlier import EarlierSearch, EarlierTrial
from ddp_launcher.search.progress import Progress
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo
from ddp_launcher.sweep.sweep import Sweep


class PlanRepeat(Protocol):
    def __call__(self, trial: Trial, num: int, *, must_run: bool = False) -> Planned: ...


class Resume:
    def __init__(self, sweep: Sweep, study: Study, progress: Progress) -> None:
        self._sweep, self._study, self._progress = sweep, study, progress
        self._info, self._curves_of = progress.info, saved_curves(sweep.folder.dir)

    def run(self, earlier: EarlierSearch, plan: PlanRepeat) -> list[Trial]:
        """Returns the trials that have jobs left to run."""
        folder = self._sweep.folder
        retried = jobs_to_retry(folder.earlier, earlier, self._info)
        plans = {
            record: plan(each.trial, record.job, must_run=record.job in retried)
            for each in earlier.trials
            for record in each.records
        }
        changed = {old.job for old, new in plans.items() if not new.has_config_of(old)}
        for each in earlier.trials:
            self._refuse_stale_result(each, changed)
        for record in plans:
            if record.job in changed and record.outdated_in is None:
                folder.amend(record, outdated_in=folder.earlier.run)
        for job in self._study.stored.keys() - {each.trial.jobs[0] for each in earlier.trials}:
            if (stored := self._study.stored[job]).state == TrialState.RUNNING:  # drawn, and killed before it started
                self._study.tell(stored.number, TrialState.FAIL)
        for each in earlier.trials:
            for record in each.records:
                if (planned := plans[record]).is_kept or planned.record is record:
                    self._progress.load_curve(each.trial, planned.record)
                if planned.is_kept and (kept := self._sweep.submit(planned)):
                    self._progress.add_result(each.trial, kept)
                else:
                    each.trial.planned[record.job] = planned
            self._restore(each.trial)
        self._study.is_exhausted = False  # a trial may run again, so let the next draw check this anew
        return [each.trial for each in earlier.trials if not each.trial.has_ended]

    def _refuse_stale_result(self, earlier: EarlierTrial, changed: set[int]) -> None:
        """Refuses to resume if a result in `storage` is out of date, since Optuna cannot change a finished trial."""
        job = earlier.trial.jobs[0]
        if (stored := self._study.stored.get(job)) is None or stored.state in (TrialState.RUNNING, TrialState.FAIL):
            return
        if changed.intersection(earlier.trial.jobs):
            raise LauncherError(
                f"The config has changed since job {job} ran, and hydra.sweeper.storage holds its result. "
                "Undo the change, or search with another hydra.sweep.dir and study_name."
            )
        is_same_objective = earlier.trial.info.objective == self._info.objective
        if stored.state == TrialState.PRUNED or (is_same_objective and not any(map(is_rerun, earlier.records))):
            return
        candidates = best_first(earlier.records, self._info, self._curves_of)
        if any(each.values != tuple(stored.values) for each in candidates):
            cause = "rerun --replace" if is_same_objective else f"hydra.sweeper.objective={self._info.objective}"
            raise LauncherError(
                f"{cause} gives job {job} another value than "
                "hydra.sweeper.storage holds. Resume with a new study_name: that study gets all trials so far."
            )

    def _restore(self, trial: Trial) -> None:
        """If `storage` has the trial's result already, `trial.number` stays None, so that Optuna is not told twice."""
        stored = self._study.stored.get(trial.jobs[0])
        stays_failed = trial.has_ended and trial.ending()[0] == TrialState.FAIL
        if stored and stored.state == TrialState.RUNNING:  # its launcher was killed
            trial.number = stored.number
        elif not stored or (stored.state == TrialState.FAIL and not stays_failed):
            curve = self._progress.take_curve(trial) if trial.has_ended else {}
            trial.number = self._study.restore(trial.info, curve)
        number = self._study.stored[trial.jobs[0]].number if trial.number is None else trial.number
        self._study.note_tried(number)
        if trial.has_ended:
            self._progress.finish(trial)
            if trial.has_failed_config:
                self._study.note_failed_config(number)


def jobs_to_retry(runs: EarlierRuns, earlier: EarlierSearch, info: SweepInfo) -> set[int]:
    """If no trial has a result, the script or a setting was at fault and may be fixed now, so failed jobs run again."""
    curves_of, statuses = saved_curves(runs.dir), {record.status for record in earlier.records}

    def has_failed(record: JobRecord) -> bool:
        """An ambiguous objective is no failure if all metrics were logged: `hydra.sweeper.objective` can settle it."""
        if record.status is not JobStatus.DONE:
            return record.status is JobStatus.FAILED
        objective = objective_of(record, info, curves_of)
        return not (objective.values or (objective.is_ambiguous and record.metrics.keys() >= set(info.metrics)))

    if runs.is_requeued or JobStatus.SUSPECT in statuses or best_first(earlier.records, info, curves_of):
        return set()
    return {record.job for record in earlier.records if has_failed(record)}
