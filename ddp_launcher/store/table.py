"""Which of a folder's records, over all its runs, make up its one table, and which of them may win.

It is a pure function of the records. Only a job that has a result supersedes another, so a run that has just begun,
or that was stopped, takes nothing out of the table. Until then, the earlier job and the later one each have a row.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord, TrialInfo


@dataclass(frozen=True)
class Cell:
    """The jobs that compete with each other. Only a search with `for_each` has more than one cell."""

    overrides: tuple[str, ...]  # see `TrialInfo.cell`
    contenders: list[JobRecord]  # a search's trials, or else the jobs of the latest run that has a result
    final_runs: list[JobRecord]  # if there are any, the winner is among these
    is_final_stale: bool = False  # trials have changed since the finalists were chosen

    @property
    def suspects(self) -> list[JobRecord]:
        return [record for record in (*self.contenders, *self.final_runs) if record.status is JobStatus.SUSPECT]


@dataclass(frozen=True)
class Table:
    jobs: list[JobRecord]  # in job order
    superseded: list[JobRecord]
    cells: list[Cell]  # at least one, in the order of their first jobs

    @property
    def contenders(self) -> list[JobRecord]:
        return [record for cell in self.cells for record in cell.contenders]

    @property
    def final_runs(self) -> list[JobRecord]:
        return [record for cell in self.cells for record in cell.final_runs]

    @property
    def deciding_run(self) -> int | None:
        """The run whose `SweepInfo` says what the contenders optimise."""
        return max((record.run for record in self.contenders), default=None)


def make_table(records: Iterable[JobRecord], *, is_live: bool = False) -> Table:
    """A later job that never started has a row only while its sweep `is_live`."""
    records = sorted(records, key=lambda record: (record.job, record.run))
    latest_trials = _latest([record for record in records if record.trial], is_live, can_win)
    searches = {record.trial.search for record in latest_trials if record.trial}
    shown = _not_superseded([each for each in records if not each.trial or each.trial.search in searches], is_live)
    jobs = [record for record in records if record in shown]
    superseded = [record for record in records if record not in shown]
    latest = max(jobs, key=lambda record: (can_win(record), record.run), default=None)
    if latest is None or latest.trial is None:
        contenders = [record for record in jobs if latest and record.run == latest.run]
        return Table(jobs, superseded, [Cell((), contenders, [])])
    of_all_runs = by_cell(of_search(records, latest.trial.search))
    search = by_cell(_one_for_each_number(of_search(jobs, latest.trial.search)))
    return Table(jobs, superseded, [_make_cell(each, of_all_runs[cell]) for cell, each in search.items()])


def _make_cell(jobs: list[JobRecord], of_all_runs: list[JobRecord]) -> Cell:
    trials = [record for record in jobs if not record.is_final_run]
    # A trial whose config has changed competes until a trial with the new config has a result.
    newest = max((record.first_run for record in trials if record.has_result), default=0)
    contenders = [record for record in trials if record.outdated_in is None or record.outdated_in > newest]
    final_runs, final = _final_round([record for record in jobs if record.is_final_run])
    is_stale = final is not None and (final.superseded_trials != superseded_trials(of_all_runs) or contenders != trials)
    return Cell(jobs[0].cell, contenders, final_runs, is_stale)


def by_cell(records: Iterable[JobRecord]) -> dict[tuple[str, ...], list[JobRecord]]:
    cells: dict[tuple[str, ...], list[JobRecord]] = {}
    for record in records:
        cells.setdefault(record.cell, []).append(record)
    return cells


def can_win(record: JobRecord) -> bool:
    """Only with such a job does a search take the place of an earlier one."""
    return record.has_result and not (record.trial and record.trial.lacks_objective)


def request_key(overrides: Sequence[str], variables: str | None, config_name: str | None) -> Hashable:
    """What the user has asked for, apart from the content of the config files and the code."""
    return frozenset(override.lstrip("+") for override in overrides), variables, config_name


def request_of(record: JobRecord) -> Hashable:
    if record.trial:
        return record.trial.search, record.job
    return request_key(record.overrides, record.variables, record.config_name)


def of_last_run(records: Sequence[JobRecord]) -> list[JobRecord]:
    last_run = max((record.run for record in records), default=0)
    replaced = _replaced_ids(records)
    return [record for record in records if record.run == last_run and record.id not in replaced]


def of_search(records: Iterable[JobRecord], search: str) -> list[JobRecord]:
    return [record for record in records if record.trial and record.trial.search == search]


def superseded_trials(of_cell: Iterable[JobRecord]) -> str:
    """A digest that changes whenever a result of this cell's trials gives way to another. Empty if none has."""
    results = [record for record in of_cell if record.has_result and not record.is_final_run]
    ids = sorted(record.id for record in set(results) - _not_superseded(results, is_live=False))
    return hashlib.sha256(" ".join(ids).encode()).hexdigest()[:12] if ids else ""


def _not_superseded(records: list[JobRecord], is_live: bool) -> set[JobRecord]:
    """A result supersedes the jobs that it `replaces`, and those of earlier runs with the same request."""
    by_request = defaultdict(list)
    for record in records:
        by_request[request_of(record)].append(record)
    replaced = _replaced_ids(records)
    # Replaced jobs still supersede: when `rerun --replace` adds an override, its record has another request.
    return {record for same in by_request.values() for record in _latest(same, is_live) if record.id not in replaced}


def _replaced_ids(records: Iterable[JobRecord]) -> set[str]:
    return {earlier for record in records if record.has_result for earlier in record.replaces}


def _latest(
    records: list[JobRecord], is_live: bool, counts: Callable[[JobRecord], bool] = lambda record: record.has_result
) -> list[JobRecord]:
    """Those of the latest run that has a result, and those of the latest run of all."""
    finished = max((record.run for record in records if counts(record)), default=None)
    begun = [record for record in records if record.attempts or is_live] or records
    last = max((record.run for record in begun), default=None)
    return [record for record in records if record.run in (finished, last)]


def _one_for_each_number(records: list[JobRecord]) -> list[JobRecord]:
    """While a job runs again, its earlier result counts, unless it is a final run that is outdated."""

    def counts(record: JobRecord) -> bool:
        return record.has_result and not (record.is_final_run and record.outdated_in is not None)

    by_number = {record.job: record for record in sorted(records, key=counts)}
    return [by_number[num] for num in sorted(by_number)]


def _final_round(records: list[JobRecord]) -> tuple[list[JobRecord], TrialInfo | None]:
    """The latest round in which all finalists have ended, or else in which one has.

    Each job's `TrialInfo` describes the round that it was last chosen for. That info is returned with the round's jobs.
    """
    infos = {record: record.trial for record in records if record.trial and record.outdated_in is None}
    rounds = []
    for record, round_ in infos.items():
        jobs = [
            job
            for job, its in infos.items()
            if its.finalist in round_.finalists and its.final_runs == round_.final_runs
        ]
        ended_runs = Counter(job.first_job for job in jobs if job.has_result or job.status is JobStatus.FAILED)
        if ended_finalists := sum(count == round_.repeats for count in ended_runs.values()):
            has_ended = ended_finalists >= len(round_.finalists)
            rounds.append(((has_ended, record.run), jobs, round_))
    return max(rounds, key=lambda each: each[0])[1:] if rounds else ([], None)
