"""The search of one cell: its trials, each told to Optuna as soon as its jobs have ended, and its final round.

The jobs' records and metrics files are enough to build the study again, so `resume` needs no database.
"""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from optuna.trial import TrialState

from ddp_launcher.coordinator.events import MetricsLogged
from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.plan import PlanJob, Planned
from ddp_launcher.results.objective import Winner, find_winner
from ddp_launcher.search.budget import Budget
from ddp_launcher.search.cells import CellSetup
from ddp_launcher.search.earlier import EarlierSearch, JobNumbers
from ddp_launcher.search.final_round import runs_before_their_trial, runs_to_repeat
from ddp_launcher.search.progress import Progress
from ddp_launcher.search.resume import Resume
from ddp_launcher.search.settings import has_prior
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import Trial
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.store.table import Cell, make_table, of_search, superseded_trials
from ddp_launcher.sweep.sweep import Outcome, Recorded, Sweep

log = logging.getLogger(__name__)

CheckJob = Callable[[Sequence[str], int], object]  # raises an error if a job with these overrides and number cannot run


class Search:
    def __init__(self, sweep: Sweep, setup: CellSetup, numbers: JobNumbers, plan: PlanJob, check: CheckJob) -> None:
        self._sweep, self.setup, self._numbers, self._plan, self._check = sweep, setup, numbers, plan, check
        self._settings, self._space, self._final = settings, space, _ = setup.settings, setup.space, setup.final
        self._earlier = EarlierSearch(sweep.folder.earlier, space, setup.name)
        self.study = Study(settings, space, numbers.search_id, setup.name, setup.own_values)
        self._progress = Progress(sweep, settings, self.study)
        self.failures = self._progress.failures
        self.trials = {job: each.trial for each in self._earlier.trials for job in each.trial.jobs}  # by job number
        self.latest_job: Job | None = None
        self._budget = Budget(settings, len(self._earlier.trials), self._records())
        self._may_draw = not self._was_in_final_round()
        self._unfinished: deque[Trial] = deque()  # earlier trials that wait to run again
        self._running: set[Trial] = set()
        self._unrecorded: set[int] = set()  # with `storage`: jobs that have ended, until their records are on disk
        self._final_jobs: deque[tuple[list[str], int, TrialInfo]] | None = None  # None until finalists are chosen
        self._repeated_runs = runs_to_repeat(sweep.folder.earlier, self._earlier)

    @property
    def size(self) -> int:
        """How many jobs it has in all, as far as is known before it runs."""
        trials = self._budget.drawn + self._may_draw * self._budget.draws_left(()) if self._space.has_draws else 1
        finalists = min(trials, self._settings.finalists + has_prior(self._settings))
        return trials * len(self._space.repeats) + finalists * len(self._final.runs)

    @property
    def used(self) -> tuple[float, int]:
        """How far it has come: in the seconds of `budget_s`, and in trials."""
        return self._budget.used_s(self._running), self._budget.drawn - len(self._unfinished)

    @property
    def busy(self) -> int:
        """Its trials that run. A held one waits to see how its card's next job does, so it leaves room for that job."""
        return sum(bool(set(trial.jobs) - trial.results.keys() - self._sweep.held) for trial in self._running)

    def resume(self) -> None:
        if not self._final.runs:  # the user has dropped the final round
            self._mark_outdated(self._earlier.final_runs)
        if trials := self._earlier.trials:
            self._unfinished.extend(
                Resume(self._sweep, self.study, self._progress).run(self._earlier, self._plan_repeat)
            )
            log.info(f"{self.setup.title}Resuming: {len(trials) - len(self._unfinished)} trials are finished already")

    def wanted(self, *, is_in_time: bool) -> int:
        """How many trials would start now, if there were room for them."""
        # While a record is being written, the sampler does not know that job's result yet.
        if self.failures.stop_the_search or self._unrecorded or self._final_jobs is not None:
            return 0
        is_used_up = self.study.is_exhausted or (self.trials and not self._space.has_draws)
        may_draw = self._may_draw and is_in_time and not is_used_up
        return len(self._unfinished) + may_draw * self._budget.draws_left(self._running)

    def start_trial(self) -> Trial | None:
        """Repeats that find no free slot wait in the queue, and no further trial is drawn until they have started."""
        if (trial := self._unfinished.popleft() if self._unfinished else self._draw()) is None:
            return None
        try:
            left = (num for num in trial.jobs if num not in trial.results)
            jobs = [trial.planned.pop(num) if num in trial.planned else self._plan_repeat(trial, num) for num in left]
        except LauncherError:
            if trial.number is not None:
                self.study.tell(trial.number, TrialState.FAIL)
            raise
        self._running.add(trial)
        self._budget.note_start(trial)
        for planned in jobs:
            self._budget.note_job(planned.record)
            if kept := self._sweep.submit(planned):
                self._progress.load_curve(trial, kept.record)
                self.on_event(kept)
        return trial

    def next_final_job(self, *, is_in_time: bool) -> Planned | None:
        """None until its trials have ended, and after the round's last job."""
        if self._final_jobs is None:
            is_searching = self._running or self.wanted(is_in_time=is_in_time)
            if is_searching or self.failures.stop_the_search or not self._final.runs:
                return None
            self._final_jobs = deque(self._choose_finalists())
        if not self._final_jobs:
            return None
        overrides, num, info = self._final_jobs.popleft()
        return self._plan(overrides, num, info, must_run=num in self._repeated_runs)

    def on_event(self, event: MetricsLogged | Outcome | Recorded) -> None:
        """Of one of its trials' jobs."""
        trial = self.trials[event.job.num]
        if isinstance(event, MetricsLogged):
            self._progress.on_metrics(trial, event)
            return
        if isinstance(event, Recorded):
            self._unrecorded.remove(event.job.num)
        else:
            self._progress.add_result(trial, event)
            if self._settings.storage:  # the record first, or after a kill the database could hold a result without one
                self._unrecorded.add(event.job.num)
                self._sweep.request_recorded(event)
        if trial.has_ended and self._unrecorded.isdisjoint(trial.jobs):
            self._running.remove(trial)
            self._budget.note_end(trial)
            self._progress.finish(trial)

    def raise_if_failed(self) -> None:
        self.failures.raise_if_stopped()
        if (winner := self._winner_of(self._cell())).withheld:
            raise JobError(f"The search names no winner, since {winner.withheld}.")
        if winner.is_final and not winner.best:
            raise JobError("No finalist has a result from all of its runs. A resume repeats the runs that failed.")
        if not winner.best:
            raise self.failures.explain_no_result()

    def _choose_finalists(self) -> list[tuple[list[str], int, TrialInfo]]:
        trials = self._winner_of(replace(self._cell(), final_runs=[], is_final_stale=False))
        if not (finalists := self._final.choose(trials, self.trials)):
            return []
        count, jobs = len(self._final.runs), ", ".join(str(trial.jobs[0]) for trial in finalists)
        runs = f"{count} run{'s' * (count != 1)}"
        configs = "configs of jobs" if len(finalists) > 1 else "config of job"
        log.info(f"{self.setup.title}Final round: {runs} of each finalist, with the {configs} {jobs}.")
        self._mark_outdated(runs_before_their_trial(self._earlier))
        return list(self._final.jobs(finalists, self._earlier, self._numbers, superseded_trials(self._records())))

    def _mark_outdated(self, records: Sequence[JobRecord]) -> None:
        for record in records:
            self._sweep.folder.amend(record, outdated_in=self._sweep.folder.earlier.run)

    def _records(self) -> list[JobRecord]:
        """Of all runs."""
        records = dict.fromkeys([*self._sweep.folder.earlier.started, *self._sweep.records])
        return [record for record in of_search(records, self._numbers.search_id) if record.cell == self.setup.name]

    def _cell(self) -> Cell:
        return make_table(self._records()).cells[0]

    def _winner_of(self, cell: Cell) -> Winner:
        return find_winner(cell, self._progress.info, self._sweep.curves_of)

    def _was_in_final_round(self) -> bool:
        """`timeout_s` counts anew in each run. A requeue during the final round must still draw no more trials."""
        last_run = max((record.run for record in self._earlier.records), default=0)
        is_requeued = self._sweep.folder.earlier.is_requeued
        return is_requeued and any(record.run == last_run for record in self._earlier.final_runs)

    def _draw(self) -> Trial | None:
        if (draw := self.study.draw(self._numbers.next)) is None:
            log.info(f"{self.setup.title}No further trial starts, since every config of the space has been tried.")
            return None
        number, drawn, info = draw
        if has_prior(self._settings) and info.params and not (self.trials or info.is_own_config):
            log.info(
                f"{self.setup.title}The config itself is no trial, since a tuned key has no value in it, "
                "or one outside the space. So what tuning gains over it is not measured."
            )
        jobs = self._numbers.take(len(self._space.repeats))
        trial = Trial(jobs, drawn, replace(info, objective=self._progress.info.objective), number)
        self._budget.drawn += 1
        self.trials.update(dict.fromkeys(jobs, trial))
        self.failures.note_draw(trial)
        return trial

    def _plan_repeat(self, trial: Trial, num: int, *, must_run: bool = False) -> Planned:
        overrides = self._space.overrides(trial.drawn, trial.jobs.index(num))
        planned = self._plan(overrides, num, trial.info, must_run=must_run)
        if self.latest_job is None and self._final.runs:  # a typo in `final_params` must not wait for the search's end
            self._check(self._final.overrides(trial.drawn), num)
        watched_metric = self._progress.curve_metric if self._settings.pruner else None
        planned = planned.with_job(spec=replace(planned.job.spec, watched_metric=watched_metric))
        self.latest_job = planned.job
        return planned
