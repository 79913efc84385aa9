"""The search itself. It draws a trial when a slot is free, and tells Optuna as soon as the trial's jobs have ended.

The jobs' records and metrics files are enough to build the study again, so `resume` needs no database.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from optuna.trial import TrialState

from ddp_launcher.coordinator.events import JobHeld, MetricsLogged, Resized, SlotFree
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.plan import PlanJob, Planned
from ddp_launcher.protocol import assert_never
from ddp_launcher.results.objective import Winner, find_winner
from ddp_launcher.search import results_file
from ddp_launcher.search.earlier import EarlierSearch
from ddp_launcher.search.final_round import FinalRound
from ddp_launcher.search.progress import Progress
from ddp_launcher.search.resume import Resume
from ddp_launcher.search.settings import SearchSettings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.table import can_win, make_table, of_search, superseded_trials
from ddp_launcher.sweep.sweep import Event, Outcome, Recorded, Sweep


class Search:
    def __init__(
        self,
        sweep: Sweep,
        settings: SearchSettings,
        space: SearchSpace,
        final: FinalRound,
        plan: PlanJob,
        check: Callable[[Sequence[str], int], object],
    ) -> None:
        """`check` raises an error if a job with these overrides and this number could not run."""
        self._check = check
        self._sweep, self._settings, self._space, self._final, self._plan = sweep, settings, space, final, plan
        self._earlier = EarlierSearch(sweep.folder.earlier, space)
        self._study = Study(settings, space, self._earlier.search_id)
        self._progress = Progress(sweep, settings, self._study)
        self._failures = self._progress.failures
        self._trials = {job: each.trial for each in self._earlier.trials for job in each.trial.jobs}  # by job number
        self._unfinished: deque[Trial] = deque()  # earlier trials that wait to run again
        self._running: set[Trial] = set()
        self._unrecorded: set[int] = set()  # with `storage`: jobs that have ended, until their records are on disk
        self._latest_job: Job | None = None
        self._has_result = any(map(can_win, self._earlier.records))
        self._next_job = self._earlier.next_job
        self._draws_left = 0 if self._was_in_final_round() else max(0, settings.n_trials - len(self._earlier.trials))
        self._deadline = time.monotonic() + (settings.timeout_s or math.inf)
        trials = len(self._earlier.trials) + self._draws_left
        self.size = trials * len(space.repeats) + min(trials, settings.finalists) * len(final.runs)  # in jobs

    def run(self) -> None:
        if not self._final.runs:  # the user has dropped the final round
            for record in self._earlier.final_runs:
                self._sweep.folder.amend(record, outdated_in=self._sweep.folder.earlier.run)
        if self._earlier.trials:
            self._unfinished.extend(
                Resume(self._sweep, self._study, self._progress).run(self._earlier, self._plan_repeat)
            )
        else:
            self._on_event(SlotFree())
        while True:
            if self._latest_job and (room := self._room_for_trials()):
                self._sweep.request_slot(like=self._latest_job, count=room * len(self._space.repeats))
            if (event := self._sweep.next_event()) is None:
                break
            self._on_event(event)
        is_stopped = self._sweep.is_ending or self._failures.stop_the_search
        if self._final.runs and not is_stopped:
            self._run_final_round()

    def save_results(self) -> None:
        folder = self._sweep.folder
        if (winner := self._winner()).best:
            results_file.announce(results := results_file.describe(winner), folder.dir)
            self._study.note("winner", results)
        elif self._has_result:
            results_file.move_aside(folder.dir, folder.earlier.run)

    def raise_if_failed(self) -> None:
        if self._sweep.is_ending:  # by on_failure=stop, so the launcher raises the job's own error
            return
        self._failures.raise_if_stopped()
        if (winner := self._winner()).withheld:
            raise JobError(f"The search names no winner, since {winner.withheld}.")
        if winner.is_final and not winner.best:
            raise JobError("No finalist has a result from all of its runs. A resume repeats the runs that failed.")
        if not winner.best:
            raise self._failures.explain_no_result()

    def _run_final_round(self) -> None:
        records = self._records()
        trials = replace(make_table(records).cells[0], final_runs=[], is_final_stale=False)
        if finalists := self._final.choose(
            find_winner(trials, self._progress.info, self._sweep.curves_of), self._trials
        ):
            superseded = superseded_trials(records)
            self._final.run(self._sweep, self._plan, finalists, self._earlier, self._next_job, superseded)

    def _records(self) -> list[JobRecord]:
        """This search's, of all runs."""
        records = dict.fromkeys([*self._sweep.folder.earlier.started, *self._sweep.records])
        return of_search(records, self._earlier.search_id)

    def _winner(self) -> Winner:
        return find_winner(make_table(self._records()).cells[0], self._progress.info, self._sweep.curves_of)

    def _was_in_final_round(self) -> bool:
        """`timeout_s` counts anew in each run. A requeue during the final round must still draw no more trials."""
        last_run = max((record.run for record in self._earlier.records), default=0)
        is_requeued = self._sweep.folder.earlier.is_requeued
        return is_requeued and any(record.run == last_run for record in self._earlier.final_runs)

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
        number, drawn, info = draw
        jobs = range(self._next_job, self._next_job + len(self._space.repeats))
        self._draws_left, self._next_job = self._draws_left - 1, jobs.stop
        trial = Trial(jobs, drawn, replace(info, objective=self._progress.info.objective), number)
        self._trials.update(dict.fromkeys(jobs, trial))
        self._failures.note_draw(trial)
        return trial

    def _start(self, trial: Trial) -> None:
        """Repeats that find no free slot wait in the queue, and no further trial is drawn until they have started."""
        try:
            left = (num for num in trial.jobs if num not in trial.results)
            jobs = [trial.planned.pop(num) if num in trial.planned else self._plan_repeat(trial, num) for num in left]
        except LauncherError:
            if trial.number is not None:
                self._study.tell(trial.number, TrialState.FAIL)
            raise
        self._running.add(trial)
        for planned in jobs:
            if kept := self._sweep.submit(planned):
                self._progress.load_curve(trial, kept.record)
                self._on_outcome(trial, kept)

    def _plan_repeat(self, trial: Trial, num: int, *, must_run: bool = False) -> Planned:
        overrides = self._space.overrides(trial.drawn, trial.jobs.index(num))
        planned = self._plan(overrides, num, trial.info, must_run=must_run)
        if self._latest_job is None and self._final.runs:  # a typo in `final_params` must not wait for the search's end
            self._check(self._final.overrides(trial.drawn), num)
        watched_metric = self._progress.curve_metric if self._settings.pruner else None
        planned = planned.with_job(spec=replace(planned.job.spec, watched_metric=watched_metric))
        self._latest_job = planned.job
        return planned

    def _on_outcome(self, trial: Trial, outcome: Outcome) -> None:
        self._progress.add_result(trial, outcome)
        if can_win(outcome.record) and not self._has_result:  # from now on, an earlier search's winner is superseded
            self._has_result = True
            results_file.move_aside(self._sweep.folder.dir, self._sweep.folder.earlier.run)
        if self._settings.storage:  # the record first, or after a kill the database could hold a result without one
            self._unrecorded.add(outcome.job.num)
            self._sweep.request_recorded(outcome)
        self._finish_if_ended(trial)

    def _finish_if_ended(self, trial: Trial) -> None:
        if trial.has_ended and self._unrecorded.isdisjoint(trial.jobs):
            self._running.remove(trial)
            self._progress.finish(trial)
