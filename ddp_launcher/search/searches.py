"""Running the searches of all cells in one sweep. When a slot is free, the cell that has had least draws a trial."""

import math
import time
from collections.abc import Sequence

from ddp_launcher.coordinator.events import JobHeld, MetricsLogged, Resized, SlotFree
from ddp_launcher.errors import JobError
from ddp_launcher.history.plan import PlanJob
from ddp_launcher.protocol import assert_never
from ddp_launcher.results.objective import find_winner
from ddp_launcher.search import results_file
from ddp_launcher.search.cells import CellSetup
from ddp_launcher.search.earlier import JobNumbers
from ddp_launcher.search.preview import draw_example
from ddp_launcher.search.search import CheckJob, Search
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.store.table import can_win, make_table, of_search
from ddp_launcher.sweep.sweep import Event, Outcome, Recorded, Sweep


class Searches:
    def __init__(self, sweep: Sweep, cells: Sequence[CellSetup], plan: PlanJob, check: CheckJob) -> None:
        self._sweep, self._check, self._numbers = sweep, check, JobNumbers(sweep.folder.earlier)
        self._searches = [Search(sweep, cell, self._numbers, plan, check) for cell in cells]
        self._settings, self._repeats = cells[0].settings, len(cells[0].space.repeats)  # these are alike in all cells
        self._search_of = {num: search for search in self._searches for num in search.trials}  # by a trial's job
        self._final_jobs: set[int] = set()  # those that are submitted, and have not ended
        self._had_result = any(map(can_win, sweep.folder.earlier.resumable_search()))
        self._has_new_result = False
        self._deadline = time.monotonic() + (self._settings.timeout_s or math.inf)
        self.size = sum(search.size for search in self._searches)  # in jobs
        self.at_once = self._settings.n_jobs and self._settings.n_jobs * self._repeats

    def run(self) -> None:
        for search in self._searches[1:]:  # the first cell's own first trial is checked before anything starts
            self._check(draw_example(search.setup), self._numbers.next)
        for search in self._searches:
            search.resume()
        while True:
            is_in_time = time.monotonic() <= self._deadline
            self._start_final_jobs(is_in_time)
            if wanting := self._wanting(is_in_time):
                jobs = (search.latest_job for search in (*wanting, *self._searches))
                if (like := next(filter(None, jobs), None)) is None:  # nothing runs yet
                    self._start_trial(wanting)
                    continue
                self._sweep.request_slot(like, count=min(sum(wanting.values()), self._room()) * self._repeats)
            if (event := self._sweep.next_event()) is None:
                break
            self._on_event(event)

    def save_results(self) -> None:
        folder = self._sweep.folder
        records = of_search(dict.fromkeys([*folder.earlier.started, *self._sweep.records]), self._numbers.search_id)
        info = folder.info or read_info(folder.dir)
        winners = {cell.overrides: find_winner(cell, info, self._sweep.curves_of) for cell in make_table(records).cells}
        if any(winner.best for winner in winners.values()):
            results_file.write(list(winners.values()), folder.dir)
        elif self._had_result or self._has_new_result:
            results_file.move_aside(folder.dir, folder.earlier.run)
        for search in self._searches:
            if (winner := winners.get(search.setup.name)) and winner.best:
                search.study.note("winner", results_file.describe(winner))

    def raise_if_failed(self) -> None:
        if self._sweep.is_ending:  # by on_failure=stop, so the launcher raises the job's own error
            return
        problems = []
        for search in self._searches:
            try:
                search.raise_if_failed()
            except JobError as error:
                problems.append(f"{search.setup.title}{error}")
        if problems:
            raise JobError("\n".join(problems))

    @property
    def _is_stopped(self) -> bool:
        return self._sweep.is_ending or any(search.failures.is_ambiguous for search in self._searches)

    def _room(self) -> int:
        """For further trials, under `hydra.sweeper.n_jobs`."""
        if self._sweep.is_resized or not self._settings.n_jobs:
            return self._sweep.settings.max_jobs
        busy = sum(search.busy for search in self._searches) + math.ceil(len(self._final_jobs) / self._repeats)
        return self._settings.n_jobs - busy

    def _wanting(self, is_in_time: bool) -> dict[Search, int]:
        """The searches that would start a trial now, with how many. The one that has had least comes first."""
        # Under `budget_s`, trials that fail at once would otherwise be drawn without an end.
        if self._is_stopped or self._room() <= 0 or len(self._sweep.records) >= self._sweep.settings.max_jobs:
            return {}
        wanted = {search: count for search in self._searches if (count := search.wanted(is_in_time=is_in_time))}
        return dict(sorted(wanted.items(), key=lambda each: each[0].used))

    def _start_trial(self, wanting: dict[Search, int]) -> None:
        for search in wanting:
            if trial := search.start_trial():
                self._search_of.update(dict.fromkeys(trial.jobs, search))
                return

    def _start_final_jobs(self, is_in_time: bool) -> None:
        """A cell's final round runs beside the other cells' trials."""
        most = math.inf if self._sweep.is_resized else self.at_once or math.inf
        for search in self._searches if self._settings.finalists else ():
            while self._sweep.unfinished < most and not self._is_stopped:
                if (planned := search.next_final_job(is_in_time=is_in_time)) is None:
                    break
                if not self._sweep.submit(planned):
                    self._final_jobs.add(planned.job.num)

    def _on_event(self, event: Event) -> None:
        match event:
            case SlotFree():
                self._start_trial(self._wanting(time.monotonic() <= self._deadline))
            case Resized() | JobHeld():  # `run` asks for a slot next, if there is room now
                pass
            case MetricsLogged() | Outcome() | Recorded():
                if search := self._search_of.get(event.job.num):
                    search.on_event(event)
                if isinstance(event, Outcome):
                    self._on_outcome(event)
            case _:
                assert_never(event)

    def _on_outcome(self, outcome: Outcome) -> None:
        self._final_jobs.discard(outcome.job.num)
        # The results file is written at the search's end, which a killed search never reaches. So it must go now.
        if (
            can_win(outcome.record)
            and outcome.record.run == self._sweep.folder.earlier.run
            and not self._has_new_result
        ):
            self._has_new_result = True
            results_file.move_aside(self._sweep.folder.dir, self._sweep.folder.earlier.run)
