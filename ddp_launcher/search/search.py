"""The search itself. A trial is drawn at the moment that a slot is free, and told as soon as its job has ended.

The jobs' records and metrics files are enough to build the study again, so `resume` needs no database.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import optuna
from optuna.trial import TrialState

from ddp_launcher.coordinator.events import MetricsLogged, SlotFree
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.protocol import assert_never
from ddp_launcher.search.objective import objective_values
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import has_result, move_old_results_aside, open_study, save_results
from ddp_launcher.store.metrics import Curve, read_curves
from ddp_launcher.store.records import JobRecord, latest_search
from ddp_launcher.sweep.sweep import Event, Outcome, Sweep

log = logging.getLogger(__name__)

_MOST_POINTS = 50  # told to Optuna of a curve that no pruner needs; with a database, each point takes milliseconds
_RESULTS = (JobStatus.DONE, JobStatus.PRUNED, JobStatus.FAILED)  # a resume does not run such trials again


@dataclass
class _Running:
    trial: optuna.Trial
    curve: Curve  # of the metric, over all attempts
    attempt_id: int | None = None  # of the latest point
    reported_steps: set[int] = field(default_factory=set)  # Optuna keeps the first value for each step


class Search:
    def __init__(
        self,
        sweep: Sweep,
        settings: SearchSettings,
        space: SearchSpace,
        make_job: Callable[[Sequence[str], int], Job],
        suggest_more: Callable[[optuna.Trial], None] | None = None,
    ) -> None:
        """`make_job` takes overrides and a job number. `suggest_more` is the user's `custom_search_space`."""
        self._sweep, self._settings, self._space = sweep, settings, space
        self._make_job, self._suggest_more = make_job, suggest_more
        self._earlier = latest_search(sweep.folder.resumable_records())
        before: dict[str, Any] = (self._earlier[0].trial or {}) if self._earlier else {}
        if before and before["space"] != space.lines:
            raise LauncherError(
                f"hydra.launcher.resume=true continues a search over {' '.join(before['space'])}, and this one is over "
                f"{' '.join(space.lines)}. Use the same space, or another hydra.sweep.dir."
            )
        self.size = max(settings.n_trials, len(self._earlier))
        self._id = before.get("search") or secrets.token_hex(4)
        self._study = open_study(settings, f"search-{self._id}", len(self._earlier))
        self._curve_metric = settings.metric[0] if len(settings.metric) == 1 else ""
        self._running: dict[int, _Running] = {}  # by job number
        self._queued_by_user: list[optuna.Trial] = []  # found in `storage` during a resume, and not started yet
        self._latest_job: Job | None = None
        self._next_num = max((record.job + 1 for record in self._earlier), default=0)
        self._trials_left = settings.n_trials - len(self._earlier)
        self._failures = 0
        self._has_warned_of_silence = False
        self._deadline = time.monotonic() + (settings.timeout_s or math.inf)

    def run(self) -> None:
        self._resume_earlier_trials()
        if self._latest_job is None:
            self._on_event(SlotFree())
        while True:
            if self._latest_job and self._may_start_trial:
                self._sweep.request_slot(like=self._latest_job)
            if (event := self._sweep.next_event()) is None:
                return
            self._on_event(event)

    def save_results(self) -> None:
        if self._latest_job and not self._earlier:
            move_old_results_aside(self._sweep.folder.dir, self._sweep.folder.run)
        if has_result(self._study):
            save_results(self._study, self._id, self._space, self._sweep.folder.dir)

    def raise_if_failed(self) -> None:
        if self._sweep.is_ending:  # by on_failure=stop, so the launcher raises the job's own error
            return
        if self._has_failed_too_often:
            raise JobError(f"{self._failures} trials failed: more than hydra.sweeper.max_failure_rate allows.")
        if not has_result(self._study):
            raise JobError("No trial of the search has given a result.")

    def _on_event(self, event: Event) -> None:
        match event:
            case SlotFree():
                if self._may_start_trial:
                    self._start_new_trial()
            case MetricsLogged():
                self._on_metrics(self._running[event.job.num], event)
            case Outcome():
                self._tell(self._running.pop(event.job.num), event)
            case _:
                assert_never(event)

    @property
    def _is_full(self) -> bool:
        return len(self._running) >= (self._settings.n_jobs or math.inf)

    @property
    def _has_failed_too_often(self) -> bool:
        return self._failures > self._settings.max_failure_rate * self._settings.n_trials

    @property
    def _may_start_trial(self) -> bool:
        is_over = self._sweep.is_ending or self._has_failed_too_often or time.monotonic() > self._deadline
        return self._trials_left > 0 and not (is_over or self._is_full)

    def _start_new_trial(self) -> None:
        trial, num = self._queued_by_user.pop(0) if self._queued_by_user else self._ask(), self._next_num
        self._trials_left, self._next_num = self._trials_left - 1, num + 1
        try:
            kept = self._submit(self._job_for(num, trial.params))
        except LauncherError:
            self._study.tell(trial, state=TrialState.FAIL)
            raise
        self._follow(_Running(trial, []), num, kept)

    def _ask(self) -> optuna.Trial:
        trial = self._study.ask()
        self._space.suggest(trial)
        if self._suggest_more:
            self._suggest_more(trial)
        return trial

    def _job_for(self, num: int, params: dict[str, Any]) -> Job:
        job = self._make_job(self._space.overrides(params), num)
        spec = replace(job.spec, watched_metric=self._curve_metric if self._settings.pruner else None)
        return replace(job, spec=spec, trial={"search": self._id, "space": self._space.lines, "params": params})

    def _submit(self, job: Job) -> Outcome | None:
        self._latest_job = job
        return self._sweep.submit(job)

    def _follow(self, running: _Running, num: int, kept: Outcome | None) -> None:
        running.trial.set_user_attr("search", self._id)
        running.trial.set_user_attr("job", num)
        if kept:
            self._tell(running, kept)
        else:
            self._running[num] = running

    def _on_metrics(self, running: _Running, logged: MetricsLogged) -> None:
        step, value = logged.metrics.step, logged.metrics.values.get(self._curve_metric)
        if value is None:
            return
        if running.attempt_id != logged.attempt_id:  # a new attempt replaces the curve from the step where it begins
            running.attempt_id, running.curve = logged.attempt_id, [point for point in running.curve if point[0] < step]
            if logged.metrics.question:  # the pruner needs the steps before the checkpoint that the job continues from
                for point in running.curve:
                    self._report(running, *point)
        running.curve.append((step, value))
        if logged.metrics.question:
            self._sweep.answer(logged, prune=self._report(running, step, value) and bool(running.trial.should_prune()))

    def _report(self, running: _Running, step: int, value: float) -> bool:
        """Returns False if Optuna has a value for this step already."""
        if step in running.reported_steps:
            return False
        running.reported_steps.add(step)
        running.trial.report(value, step)
        return True

    def _tell(self, running: _Running, outcome: Outcome) -> None:
        settings, curve = self._settings, running.curve
        stride = 1 if settings.pruner else 1 + len(curve) // _MOST_POINTS
        for point in curve[(len(curve) - 1) % stride :: stride]:
            if self._report(running, *point) and settings.pruner:
                running.trial.should_prune()  # successive halving fills its rungs only when it is asked
        if settings.pruner and outcome.status is JobStatus.DONE and not (curve or self._has_warned_of_silence):
            self._has_warned_of_silence = True
            log.warning(
                f"Job {outcome.job.num} never gave {self._curve_metric} to ddp_launcher.log_metrics, "
                "so hydra.sweeper.pruner cannot stop such trials early."
            )
        state, values = TrialState.PRUNED if outcome.status is JobStatus.PRUNED else TrialState.FAIL, None
        # With on_failure=ignore, a failed job has failure_value.
        if outcome.status is JobStatus.DONE or (outcome.status is JobStatus.FAILED and outcome.value is not None):
            try:
                values = objective_values(outcome, settings.metric, len(settings.direction))
                state = TrialState.COMPLETE
            except ValueError as reason:
                log.warning(f"{outcome.job.title} counts as a failed trial: {reason}.")
        self._failures += state == TrialState.FAIL and outcome.status in _RESULTS
        self._study.tell(running.trial, values, state)

    # Resuming.

    def _resume_earlier_trials(self) -> None:
        """Tell the study the trials that have a result, and then run the other trials again."""
        stored = [each for each in self._study.get_trials(deepcopy=False) if each.user_attrs.get("search") == self._id]
        for left_running in [trial for trial in stored if trial.state == TrialState.RUNNING]:
            self._study.tell(left_running.number, state=TrialState.FAIL)  # Optuna cannot continue a trial
        in_storage = {trial.user_attrs.get("job") for trial in stored}
        with_result = {t.user_attrs.get("job") for t in stored if t.state in (TrialState.COMPLETE, TrialState.PRUNED)}
        kept_count = 0
        for record in sorted(self._earlier, key=lambda record: record.status not in _RESULTS):
            assert record.trial
            while self._is_full and (event := self._sweep.next_event()):
                self._on_event(event)
            if self._sweep.is_ending:
                return
            job = self._job_for(record.job, record.trial["params"])
            is_unchanged = (job.fingerprint, job.resolved) == (record.fingerprint, record.resolved)
            if record.job in with_result and not is_unchanged:
                raise LauncherError(
                    f"The config has changed since job {record.job} ran, and hydra.sweeper.storage holds its result. "
                    "Undo the change, or search with another hydra.sweep.dir and study_name."
                )
            curve = self._saved_curve(record) if is_unchanged else []
            kept = self._submit(job)
            kept_count += kept is not None
            if not (
                kept
                and record.job in (with_result if kept.status in (JobStatus.DONE, JobStatus.PRUNED) else in_storage)
            ):
                self._follow(_Running(self._ask_for(record.trial["params"]), curve), record.job, kept)
        if self._earlier:
            log.info(f"Resuming: {kept_count} trials are finished already")

    def _saved_curve(self, record: JobRecord) -> Curve:
        return read_curves(self._sweep.folder.job_folder(record)).get(self._curve_metric, [])

    def _ask_for(self, params: dict[str, Any]) -> optuna.Trial:
        self._study.enqueue_trial(params)
        for _ in self._study.get_trials(deepcopy=False, states=(TrialState.WAITING,)):
            if (trial := self._ask()).params == params:
                return trial
            self._queued_by_user.append(trial)
        raise LauncherError(f"The search cannot be resumed: its space no longer gives the trial {params}.")
