"""Passing the trials' progress to Optuna: logged values go to the pruner, and each trial's end to the study."""

import logging
import math
from collections import defaultdict
from dataclasses import replace

import optuna
from optuna.trial import TrialState

from ddp_launcher.coordinator.events import MetricsLogged
from ddp_launcher.coordinator.job import Job
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import as_numbers, has_several_series, objective_of, ranks_by_best
from ddp_launcher.search.failures import Failures
from ddp_launcher.search.pruning import Pruning
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import JobResult, Trial
from ddp_launcher.store.metrics import Curves, read_curves
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.sweep.sweep import Outcome, Sweep

log = logging.getLogger(__name__)

_MOST_POINTS = 50  # without a pruner, Optuna gets about so many points of a curve; a database takes ms for each
_WITH_RUNGS = (optuna.pruners.SuccessiveHalvingPruner, optuna.pruners.HyperbandPruner)


class Progress:
    def __init__(self, sweep: Sweep, settings: SearchSettings, study: Study) -> None:
        self._sweep, self._settings, self._study = sweep, settings, study
        self.info = sweep.folder.info or read_info(sweep.folder.dir)  # under Slurm, the login node has written it
        self.failures = Failures(settings)
        self.curve_metric = settings.metric[0] if len(settings.metric) == 1 else ""
        self._has_rungs = isinstance(settings.pruner, _WITH_RUNGS)
        self._pruning = Pruning(study)
        # The objectives' curves, by job, until it ends. Waiting for its metrics file would delay the pruner's answers.
        self._curves: dict[int, Curves] = defaultdict(Curves)
        self._lowest: dict[Trial, float] = {}  # the best value of each that may win, signed so that lower is better
        self._has_warned_of_silence = False

    def on_metrics(self, trial: Trial, logged: MetricsLogged) -> None:
        job, step, is_known = logged.job, logged.metrics.step, logged.metrics.has_known_step
        values = {name: value for name, value in logged.metrics.values.items() if name in self._settings.metric}
        self._curves[job.num].add(step, ("this run", logged.attempt_id), values, is_counted=not is_known)
        if (value := values.get(self.curve_metric)) is not None and is_known:
            self._add_point(trial, job.num, logged.attempt_id, step, value)
        if logged.metrics.question:
            must_stop = (
                is_known and self._pruning.must_stop(trial, job.num, step) and not self._is_misjudged(trial, job)
            )
            if trial.number is not None and self._has_rungs:
                self._sweep.note_rungs(job, self._study.rungs(trial.number))
            self._sweep.answer(logged, prune=must_stop)

    def _add_point(self, trial: Trial, job: int, attempt: int | None, step: int, value: float) -> None:
        trial.add_point(job, attempt, step, value)
        loss = -value if self._settings.direction == ["maximize"] else value
        self._lowest[trial] = min(self._lowest.get(trial, math.inf), loss)

    def _is_misjudged(self, trial: Trial, job: Job) -> bool:
        """Whether the value that the pruner has rejected is not what will rank the trial."""
        record = self._sweep.record_of(job)
        if self.curve_metric in record.collected and has_several_series(self._curves[job.num][self.curve_metric]):
            return True
        others = (loss for other, loss in self._lowest.items() if other is not trial)
        return ranks_by_best(record, self.info) and self._lowest.get(trial, math.inf) < min(others, default=-math.inf)

    def load_curve(self, trial: Trial, record: JobRecord) -> None:
        """Adds to the trial what the job has logged in earlier runs."""
        curves = read_curves(record.metrics_file(self._sweep.folder.dir)) if self._settings.metric else Curves()
        self._curves[record.job] = curves
        # Trials without a `draw` have counted their steps in another way, so the pruner must not compare with them.
        # So may a later attempt whose steps we have counted; see `Metrics.has_known_step`.
        is_comparable = trial.info.draw and not (record.attempts > 1 and curves.is_counted(self.curve_metric))
        for step, value in curves.get(self.curve_metric, []) if is_comparable else ():
            self._add_point(trial, record.job, None, step, value)

    def take_curve(self, trial: Trial) -> dict[int, float]:
        """The points that the study lacks."""
        return trial.take_unreported(None if self._settings.pruner else _MOST_POINTS)

    def add_result(self, trial: Trial, outcome: Outcome) -> None:
        job, result = outcome.job, JobResult(outcome.status)
        curves = self._curves.pop(job.num, Curves())
        if outcome.status is JobStatus.DONE:
            result = self._result_of_done(trial, outcome, curves)
        elif outcome.status is JobStatus.FAILED:
            # With on_failure=ignore its value is failure_value. The sampler sees that, but the job cannot win.
            values = as_numbers(outcome.value, len(self._settings.direction))
            reason = outcome.failure.summary if outcome.failure else outcome.record.failure
            text = f"{job.title} failed: {reason}"
            result = replace(result, problem=text, lost_node=outcome.record.lost_node)
            if values and not result.lost_node:
                result = JobResult(outcome.status, values, ignored_failure=text)
        trial.results[job.num] = result
        trial.is_rejected |= outcome.status is JobStatus.PRUNED

    def finish(self, trial: Trial) -> None:
        """Tells Optuna the trial's result. Call it once all of the trial's jobs have ended."""
        state, values = trial.ending()
        self.failures.note_end(trial, has_result=state != TrialState.FAIL and not trial.why_it_cannot_win)
        if state != TrialState.COMPLETE or trial.why_it_cannot_win:
            self._lowest.pop(trial, None)  # a trial that is behind only this one may still win
        if trial.number is not None:
            for step, value in self.take_curve(trial).items():
                self._study.report(trial.number, step, value)
            self._study.tell(trial.number, state, values)
            if trial.has_failed_config:
                self._study.note_failed_config(trial.number)

    def _result_of_done(self, trial: Trial, outcome: Outcome, curves: Curves) -> JobResult:
        job, objective = outcome.job, objective_of(outcome.record, self.info, lambda _: curves)
        problem = objective.problem and f"{job.title}: {objective.problem}"
        if (info := outcome.record.trial) and info.lacks_objective != (objective.values is None):
            self._sweep.amend_trial(outcome.record, replace(info, lacks_objective=objective.values is None))
        if objective.is_ambiguous:
            self.failures.note_ambiguity(problem)
        elif problem:
            log.warning(f"{job.title} counts as a failed trial: {objective.problem}.")
        if (step := trial.last_step(job.num)) is not None:
            self._pruning.last_steps.add(step)
        elif self._settings.pruner and not (self._has_warned_of_silence or self.curve_metric in curves):
            self._has_warned_of_silence = True
            log.warning(
                f"Job {job.num} never logged {self.curve_metric} as it trained, "
                "so hydra.sweeper.pruner cannot stop such trials early."
            )
        return JobResult(outcome.status, objective.values, problem)
