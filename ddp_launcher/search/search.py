"""The search itself. It draws a trial when a slot is free, and tells Optuna as soon as the trial's jobs have ended.

The jobs' records and metrics files are enough to build the study again, so `resume` needs no database.
"""

import math
import time
from collections import deque
from dataclasses import replace

from optuna.trial import TrialState

from ddp_launcher.coordinator.events import JobHeld, MetricsLogged, Resized, SlotFree
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.protocol import assert_never
from ddp_launcher.results.objective import Winner, find_winner, saved_curves
from ddp_launcher.search import results_file
from ddp_launcher.search.earlier import Earlier
from ddp_launcher.search.final_round import FinalRound, MakeJob
from ddp_launcher.search.progress import Progress
from ddp_launcher.search.resume import Resume
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial
from ddp_launcher.sweep.sweep import Event, Outcome, Recorded, Sweep
from ddp_launcher.system.shortening import JobLabels


class Search:
    def __init__(
        self, sweep: Sweep, settings: SearchSettings, space: SearchSpace, final: FinalRound, make_job: MakeJob
    ) -> None:
        self._sweep, self._settings, self._space, self._final = sweep, settings, space, final
        labels = JobLabels(space.choices, shared=set(space.fixed.values()))
        self._make_job: MakeJob = lambda overrides, num: replace(make_job(overrides, num), labels=labels)
        self._earlier = Earlier(sweep.folder.resumable_records(), space)
        self._study = Study(settings, space, self._earlier.search_id)
        self._progress = Progress(sweep, settings, self._study)
        self._failures = self._progress.failures
        self._trials = {job: each.trial for each in self._earlier.trials for job in each.trial.jobs}  # by job number
        self._unfinished: deque[Trial] = deque()  # earlier trials that wait to run again
        self._running: set[Trial] = set()
        self._unrecorded: set[int] = set()  # with `storage`: jobs that have ended, until their records are on disk
        self._latest_job: Job | None = None
        self._next_job = self._earlier.next_job
        self._draws_left = 0 if self._was_in_final_round() else max(0, settings.n_trials - len(self._earlier.trials))
        self._deadline = time.monotonic() + (settings.timeout_s or math.inf)
        trials = len(self._earlier.trials) + self._draws_left
        self.size = trials * len(space.repeats) + min(trials, settings.finalists) * len(final.runs)  # in jobs

    def run(self) -> None:
        if self._earlier.trials:
            self._unfinished.extend(Resume(self._sweep, self._study, self._progress).run(self._earlier, self._compose))
        else:
            self._on_event(SlotFree())
        while True:
            if self._latest_job and (room := self._room_for_trials()):
                self._sweep.request_slot(like=self._latest_job, count=room * len(self._space.repeats))
            if (event := self._sweep.next_event()) is None:
                break
            self._on_event(event)
        is_stopped = self._sweep.is_ending or self._failures.stop_the_search
        if self._final.runs and not is_stopped and (finalists := self._final.choose(self._winner(), self._trials)):
            self._final.run(self._sweep, self._make_job, finalists, self._earlier, self._next_job)

    def save_results(self) -> None:
        folder = self._sweep.folder
        if (winner := self._winner()).best:
            results_file.announce(results := results_file.describe(winner), folder.dir)
            self._study.note("winner", results)
        elif self._sweep.records:
            results_file.move_aside(folder.dir, folder.run)

    def raise_if_failed(self) -> None:
        if self._sweep.is_ending:  # by on_failure=stop, so the launcher raises the job's own error
            return
        self._failures.raise_if_stopped()
        if (winner := self._winner()).is_final and not winner.best:
            raise JobError("No finalist has a result from all of its runs. A resume repeats the runs that failed.")
        if not winner.best:
            raise self._failures.explain_no_result()

    def _winner(self) -> Winner:
        return find_winner(self._sweep.records, self._progress.info, self._sweep.curves_of)

    def _was_in_final_round(self) -> bool:
        """`timeout_s` counts anew in each run. A requeue during the final round must still draw no more trials."""
        curves_of = saved_curves(self._sweep.folder.dir)
        return self._sweep.is_requeued and find_winner(self._earlier.records, self._progress.info, curves_of).is_final

    def _on_event(self, event: Event) -> None:
        match event:
            case SlotFree():
                if self._room_for_trials() and (trial := self._next_trial()):
                    self._start(trial)
            case Resized() | JobHeld():  # `run` asks for a slot next, if there is room now
                pass
            case MetricsLogged():
                self._progress.on_metrics(self._trials[event.job.num], event)
            case Outcome():
                self._on_outcome(self._trials[event.job.num], event)
            case Recorded(job):
                self._unrecorded.remove(job.num)
                self._finish_if_ended(self._trials[job.num])
            case _:
                assert_never(event)

    def _room_for_trials(self) -> int:
        """How many trials would start now, if there were slots for them."""
        # While a record is being written, the sampler does not know that job's result yet.
        if self._sweep.is_ending or self._failures.stop_the_search or self._unrecorded:
            return 0
        may_draw = time.monotonic() <= self._deadline and not self._study.is_exhausted
        left = len(self._unfinished) + self._draws_left * may_draw
        most = None if self._sweep.is_resized else self._settings.n_jobs
        if not most:
            return left
        # A held trial waits to see how its card's next job does, so it must leave room for that job.
        busy = sum(bool(set(trial.jobs) - trial.results.keys() - self._sweep.held) for trial in self._running)
        return max(0, min(left, most - busy))

    def _next_trial(self) -> Trial | None:
        if self._unfinished:
            return self._unfinished.popleft()
        if (draw := self._study.draw(self._next_job)) is None:
            return None
        number, drawn, saved = draw
        jobs = range(self._next_job, self._next_job + len(self._space.repeats))
        self._draws_left, self._next_job = self._draws_left - 1, jobs.stop
        saved.update(search=self._earlier.search_id, space=self._space.lines, objective=self._progress.info.objective)
        trial = Trial(jobs, drawn, {**saved, "first_job": jobs.start, "repeats": len(jobs)}, number)
        self._trials.update(dict.fromkeys(jobs, trial))
        self._failures.note_draw(trial)
        return trial

    def _start(self, trial: Trial) -> None:
        """Repeats that find no free slot wait in the queue, and no further trial is drawn until they have started."""
        try:
            jobs = [self._compose(trial, num) for num in trial.jobs if num not in trial.results]
        except LauncherError:
            if trial.number is not None:
                self._study.tell(trial.number, TrialState.FAIL)
            raise
        if not (self._sweep.records or self._earlier.records):  # a killed search must leave no older results file
            results_file.move_aside(self._sweep.folder.dir, self._sweep.folder.run)
        self._running.add(trial)
        for job in jobs:
            if kept := self._sweep.submit(job, must_run=job.num in trial.must_run):
                self._progress.load_curve(trial, kept.record)
                self._on_outcome(trial, kept)

    def _compose(self, trial: Trial, num: int) -> Job:
        job = self._make_job(self._space.overrides(trial.drawn, trial.jobs.index(num)), num)
        if self._latest_job is None and self._final.runs:  # a typo in `final_params` must not wait for the search's end
            self._make_job(self._final.overrides(trial.drawn), num)
        watched_metric = self._progress.curve_metric if self._settings.pruner else None
        spec = replace(job.spec, watched_metric=watched_metric, is_old_search=self._progress.info.is_old_search)
        self._latest_job = replace(job, spec=spec, trial=trial.saved)
        return self._latest_job

    def _on_outcome(self, trial: Trial, outcome: Outcome) -> None:
        self._progress.add_result(trial, outcome)
        if self._settings.storage:  # the record first, or after a kill the database could hold a result without one
            self._unrecorded.add(outcome.job.num)
            self._sweep.request_recorded(outcome.job)
        self._finish_if_ended(trial)

    def _finish_if_ended(self, trial: Trial) -> None:
        if trial.has_ended and self._unrecorded.isdisjoint(trial.jobs):
            self._running.remove(trial)
            self._progress.finish(trial)
