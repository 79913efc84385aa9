"""How many more trials a search may draw: by `n_trials`, and by the run time that is left of `budget_s`."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.search.trial import Trial
from ddp_launcher.settings.search import DEFAULT_TRIALS, SearchSettings
from ddp_launcher.store.record import JobRecord


class Budget:
    def __init__(self, settings: SearchSettings, drawn: int, records: Iterable[JobRecord]) -> None:
        """`drawn` trials have these `records` in earlier runs, also those whose results were replaced."""
        self._settings, self.drawn = settings, drawn
        self._records: dict[int, set[JobRecord]] = defaultdict(set)  # by the trial's first job
        for record in records:
            self.note_job(record)
        self._seconds = {first: self._run_time(first) for first in self._records}  # of the trials that do not run
        self._total_s = sum(self._seconds.values())

    def note_job(self, record: JobRecord) -> None:
        if not record.is_final_run:
            self._records[record.first_job].add(record)

    def note_start(self, trial: Trial) -> None:
        self._total_s -= self._seconds.pop(trial.jobs[0], 0)

    def note_end(self, trial: Trial) -> None:
        self._seconds[trial.jobs[0]] = seconds = self._run_time(trial.jobs[0])
        self._total_s += seconds

    def used_s(self, running: Collection[Trial]) -> float:
        """0 without a `budget_s`. A trial that still runs counts as at least as long as the mean of the others."""
        if self._settings.budget_s is None:
            return 0
        return self._total_s + sum(max(self._run_time(trial.jobs[0]), self._mean_s) for trial in running)

    def draws_left(self, running: Collection[Trial]) -> int:
        """With a `budget_s` this is an estimate, which grows again if the running trials turn out shorter."""
        left = math.inf if self._settings.n_trials is None else self._settings.n_trials - self.drawn
        if (budget_s := self._settings.budget_s) is not None:
            left_s = budget_s - self.used_s(running)
            fitting = math.ceil(left_s / self._mean_s) if self._mean_s else DEFAULT_TRIALS - len(running)
            left = min(left, fitting if left_s > 0 else 0)
        return int(max(0, left))

    @property
    def _mean_s(self) -> float:
        return self._total_s / len(self._seconds) if self._seconds else 0

    def _run_time(self, first_job: int) -> float:
        return sum(map(_run_time, self._records[first_job]))


def _run_time(record: JobRecord) -> float:
    """Of all its attempts. One whose launcher was killed has ended with its last progress."""
    end = time.time() if record.status is JobStatus.RUNNING else record.progress_at or 0
    return sum(
        max(0, end - attempt["started_at"]) if attempt["seconds"] is None else attempt["seconds"]
        for attempt in record.attempt_log
    )
