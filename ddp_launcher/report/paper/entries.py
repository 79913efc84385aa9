"""Which runs stand at each place of the table: a search's winner, or the config that `--select` picks from a grid."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report.paper.request import Request, column_of, setting_of
from ddp_launcher.report.paper.scores import objective_of_search, selecting_value, shown_score
from ddp_launcher.results.configs import comparable
from ddp_launcher.results.means import Group, average
from ddp_launcher.results.objective import Winner
from ddp_launcher.results.rows import Row
from ddp_launcher.store.table import request_of


@dataclass(eq=False)
class Entry:
    settings: dict[str, Any]  # the value of each key of --rows and --cols
    runs: list[Row] = field(default_factory=list)
    by_seed: dict[Hashable, float] = field(default_factory=dict)
    seed_keys: list[str] = field(default_factory=list)
    is_whole: bool = True  # no seed lacks its number. A mean of only some would favour what crashes on hard seeds.
    is_confirmed: bool = True  # False for a trial, with its luck, that stands in for a final round
    remarks: list[str] = field(default_factory=list)
    rules: list[str] = field(default_factory=list)  # see `Score.rule`
    # What it was chosen from, for the caption.
    searches: list["Search"] = field(default_factory=list)
    configs: int = 0
    selected_keys: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    trials: list[Row]
    final_runs: list[Row]  # also those of a round that is under way
    winner: Winner

    @property
    def runs(self) -> list[Row]:
        best = {record for candidate in self.winner.best for record in candidate.records}
        return [row for row in (*self.trials, *self.final_runs) if row.record in best]

    @property
    def count(self) -> int:
        """Of its trials."""
        return len({row.record.first_job for row in self.trials})

    def rows_for(self, key: str) -> list[Row]:
        """Those whose value for this key labels the entry. A final round may change a value, such as the epochs."""
        return self.trials if key in self.trials[0].sweep.info.for_each else self.runs or self.trials

    def is_fixed(self, key: str) -> bool:
        rows = [row for row in self.trials if key in row.cells or key in (row.config or {})]
        drawn = {name.lstrip("+") for row in self.trials if row.record.trial for name in row.record.trial.params}
        return key not in drawn and not _differing(([row] for row in rows), [key])


def find_entries(request: Request) -> list[Entry]:
    """In the order of the folders and their jobs."""
    results, keys = request.results, [*request.rows, *request.cols]
    places: dict[Hashable, list[Search | Group]] = defaultdict(list)
    order = {row: (results.sweeps.index(row.sweep), row.record.job) for row in results.rows}
    everything: list[Search | Group] = [*_searches(request), *_configs(request)]
    for each in sorted(everything, key=lambda each: min(order[row] for row in _rows(each))):
        places[comparable([_setting(each, key) for key in keys])].append(each)
    entries = []
    for found in places.values():
        entry = Entry({key: _setting(found[0], key) for key in keys})
        searches, configs = [x for x in found if isinstance(x, Search)], [x for x in found if isinstance(x, Group)]
        if searches and configs:
            raise _rivals_error(entry, found, "both a search and a grid")
        if searches:
            _fill_from_searches(entry, searches, request)
        else:
            _fill_from_grid(entry, configs, request)
        entries.append(entry)
    return entries


def _searches(request: Request) -> Iterable[Search]:
    row_of = {row.record: row for row in request.results.rows}
    for sweep in (sweep for sweep in request.results.sweeps if sweep.info.directions):
        if len(sweep.info.directions) > 1:
            raise LauncherError(f"{sweep.dir} has several objectives, so its searches have no single winner to show.")
        for cell, winner in zip(sweep.table.cells, sweep.winners, strict=True):
            if not cell.contenders:
                continue
            final_runs = cell.final_runs or [
                each for each in sweep.table.jobs if each.is_final_run and each.cell == cell.overrides
            ]
            search = Search([row_of[each] for each in cell.contenders], [row_of[each] for each in final_runs], winner)
            if request.select not in (None, objective := objective_of_search(search.trials[0])):
                raise LauncherError(
                    f"--select {request.select}: the search in {sweep.dir} has chosen by {objective}. "
                    "Select by that, or leave --select out."
                )
            if tuned := [key for key in (*request.rows, *request.cols) if not search.is_fixed(key)]:
                raise LauncherError(
                    f"{tuned[0]} varies within the search in {sweep.dir}, which has one winner. "
                    f"To tune each of its values alike, run a search with {tuned[0]} in hydra.sweeper.for_each."
                )
            for key in (*request.rows, *request.cols):
                if _differing(([row] for row in search.rows_for(key)), [key]):
                    raise LauncherError(
                        f"{key} varies among a winner's final runs, so it cannot be in --rows or --cols."
                    )
            yield search


def _configs(request: Request) -> list[Group]:
    results = request.results
    rows = [row for row in results.rows if not row.sweep.info.directions]
    # While a job runs again, or after that has failed, its earlier result counts.
    finished = {(row.sweep, request_of(row.record)) for row in rows if row.record.has_result}
    rows = [row for row in rows if row.record.has_result or (row.sweep, request_of(row.record)) not in finished]
    parts = defaultdict(list)  # `--rows sweep` keeps folders apart that `average` would add up
    for row in rows:
        parts[row.sweep if set(results.sweep_column) & {*request.rows, *request.cols} else None].append(row)
    return [group for part in parts.values() for group in average(replace(results, rows=part), request.over).groups]


def _fill_from_searches(entry: Entry, searches: list[Search], request: Request) -> None:
    results, entry.searches = request.results, searches
    if len(searches) > 1:
        _check_searches(entry, searches, request)
        entry.seed_keys = _differing((each.trials for each in searches), request.over)
    elif runs := searches[0].runs:
        entry.seed_keys = _differing(([row] for row in runs), results.columns_from("override"))
    for search in searches:
        runs, winner = search.runs, search.winner
        scores = _read(entry, runs, request)
        if len(searches) == 1:
            seeds = [_values([row], entry.seed_keys) for row in runs]
            entry.by_seed = {seed: scores[row] for seed, row in zip(seeds, runs, strict=True) if row in scores}
        elif scores:  # the runs of one winner share its luck in the search, so together they count once
            entry.by_seed[_values(search.trials, entry.seed_keys)] = statistics.mean(scores.values())
        if not runs:
            entry.is_whole = False
            lack = "no finalist has a result from all its runs" if winner.is_final else "no trial has a result"
            entry.remarks.append(f"A search has no winner, since {winner.withheld or lack}.")
        elif not winner.is_final and any(row.record.is_final_run for row in results.rows if row.sweep is runs[0].sweep):
            entry.remarks.append("A search's final round has no result yet, so its best trial stands here.")
            entry.is_confirmed = False
        for noun, rows in (("trial runs", search.trials), ("final runs", search.final_runs)):
            troubles = (_trouble(row) for row in rows if row.record.status != JobStatus.PRUNED)
            entry.remarks += _count(troubles, len(rows), f"{noun} of a search")
        if runs and (trial := runs[0].record.trial) and trial.edges:
            keys = " and ".join(key.lstrip("+") for key in trial.edges)
            entry.remarks.append(f"A winner has {keys} at the edge of the range, so it may be under-tuned.")


def _check_searches(entry: Entry, searches: list[Search], request: Request) -> None:
    """Several searches share a place only if they are one search on different seeds."""
    results, trials = request.results, [each.trials for each in searches]
    overridden = results.columns_from("override")
    # A config group that is a seed, such as a fold, changes values of the config too.
    has_group = any(key in overridden and key not in results.config_keys for key in request.over)
    in_one_folder = len({rows[0].sweep for rows in trials}) == 1
    settings = overridden + ([] if has_group or in_one_folder else results.columns_from("config"))
    fixed = [key for key in settings if key not in request.over and all(each.is_fixed(key) for each in searches)]
    differing = _differing(trials, fixed)
    if differing and in_one_folder:
        raise _varies_error(entry, differing, "")
    seeds = {_values(each.trials, filter(each.is_fixed, request.over)) for each in searches}
    spaces = {frozenset(rows[0].record.trial.space if rows[0].record.trial else ()) for rows in trials}
    goals = {(objective_of_search(rows[0]), rows[0].sweep.info.objective == "best") for rows in trials}
    if differing or len(seeds) < len(searches) or len(goals) > 1 or (len(spaces) > 1 and not in_one_folder):
        raise _rivals_error(entry, searches, "different searches" + f" (in {', '.join(differing)})" * bool(differing))


def _fill_from_grid(entry: Entry, configs: list[Group], request: Request) -> None:
    results, select = request.results, request.select
    entry.configs, chosen = len(configs), configs[0]
    if len(configs) > 1:
        entry.selected_keys = _keys_to_select(entry, configs, request)
    if len(configs) > 1 and select:
        # The best of a few seeds would be the luckiest, so only configs with all seeds compete.
        most = max(len(each.rows) for each in configs)
        means = {
            each: sum(sorted(selecting_value(row, select, results) for row in each.rows)) / most
            for each in configs
            if each.is_complete and len(each.rows) == most
        }
        means = {each: mean for each, mean in means.items() if not math.isnan(mean)}
        if lacking := len(configs) - len(means):
            entry.remarks.append(
                f"{lacking} of {len(configs)} configs could not be chosen, "
                f"since a run is missing, is not done or has no {select.name}."
            )
        if not means:
            entry.is_whole = False
            return
        chosen = (max if select.direction == "maximize" else min)(means, key=means.__getitem__)
    scores = _read(entry, chosen.rows, request)
    entry.by_seed = {seed: scores[row] for seed, row in chosen.by_seed.items() if row in scores}
    entry.seed_keys = _differing(([row] for row in chosen.rows), request.over)


def _keys_to_select(entry: Entry, configs: list[Group], request: Request) -> list[str]:
    results, rows = request.results, [each.rows for each in configs]
    ignored = {column_of(key, results) for sweep in results.sweeps for key in sweep.info.ignore_keys}

    def differing(*origins: str) -> list[str]:
        return _differing(rows, [key for key in results.columns_from(*origins) if key not in (*request.over, *ignored)])

    settings = differing("override", "config")
    if len({_values(each, settings) for each in rows}) < len(rows):
        if setup := differing("record"):
            raise LauncherError(
                f"Runs of one config{_at(entry)} differ in their {setup[0]}. If that changes no result, "
                f"join them with --mean-over {','.join([*request.over, *setup])}. Else add it to --rows or --cols."
            )
        raise _rivals_error(entry, configs, "the same config and seed more than once")
    keys = differing("override")
    if len({_values(each, keys) for each in rows}) < len(rows):  # a config file was edited between runs
        keys = settings
    if seeds := [key for key in keys if key.lower().endswith("seed")]:  # to select one would report the luckiest
        raise _varies_error(entry, seeds, "")
    if not request.select:
        raise _varies_error(entry, keys, ", or pick the best config with --select RESULT:min or RESULT:max")
    return keys


def _read(entry: Entry, runs: Sequence[Row], request: Request) -> dict[Row, float]:
    """The runs that have a number. The entry notes what is wrong with the others."""
    scores = {row: shown_score(row, request) for row in runs if row.record.status == JobStatus.DONE}
    values = {row: score.value for row, score in scores.items() if score.value is not None}
    entry.runs += runs
    entry.rules += [score.rule for score in scores.values() if score.rule]
    entry.remarks += _count((scores[row].remark if row in scores else _trouble(row) for row in runs), len(runs), "runs")
    entry.is_whole &= len(values) == len(runs)
    return values


def _trouble(row: Row) -> str:
    if row.record.status == JobStatus.DONE:
        return "" if row.scores else "gave no objective"
    return "failed" if row.record.status == JobStatus.FAILED else f"are not done ({row.cells['status']})"


def _count(troubles: Iterable[str], total: int, noun: str) -> list[str]:
    return [f"{count} of {total} {noun} {what}." for what, count in Counter(filter(None, troubles)).items()]


def _rows(each: Search | Group) -> list[Row]:
    return each.trials if isinstance(each, Search) else each.rows


def _setting(each: Search | Group, key: str) -> Any:
    return setting_of(each.rows_for(key) if isinstance(each, Search) else each.rows, key)


def unexplained_keys(entries: Sequence[Entry], request: Request) -> list[str]:
    """The settings in which the entries of different runs differ, although the table neither names nor selects them.

    One run reads one version of the config files. So what differs within it comes from the keys that it sweeps.
    """
    results, by_run = request.results, defaultdict(list)
    named = {*request.rows, *request.cols, *request.over}
    named |= {key for entry in entries for key in (*entry.selected_keys, *entry.seed_keys)}
    named |= {column_of(key, results) for sweep in results.sweeps for key in sweep.info.ignore_keys}
    for row in (row for entry in entries for row in entry.runs):
        by_run[row.sweep, row.record.run].append(row)
        named |= {column_of(key, results) for key in row.record.trial.params} if row.record.trial else set()
    keys = [key for key in results.columns_from("override", "config") if key not in named]
    shared = [key for key in keys if not any(_differing(([row] for row in rows), [key]) for rows in by_run.values())]
    return [
        key
        for key in shared
        if _differing((rows for rows in by_run.values() if setting_of(rows, key) is not ...), [key])
    ]


def _values(rows: Sequence[Row], keys: Iterable[str]) -> Hashable:
    return tuple(comparable(setting_of(rows, key)) for key in keys)


def _differing(parts: Iterable[Sequence[Row]], keys: Sequence[str]) -> list[str]:
    parts = list(parts)
    return [key for key in keys if len({_values(rows, [key]) for rows in parts}) > 1]


def _at(entry: Entry) -> str:
    place = " ".join(f"{key}={value}" for key, value in entry.settings.items() if value is not ...)
    return f" at {place}" if place else ""


def _varies_error(entry: Entry, keys: list[str], other_way: str) -> LauncherError:
    return LauncherError(
        f"The runs{_at(entry)} differ in {', '.join(keys)}. "
        f"Name each such key in --rows or --cols, or in --mean-over if it is a seed{other_way}."
    )


def _rivals_error(entry: Entry, found: Sequence[Search | Group], what: str) -> LauncherError:
    folders = dict.fromkeys(str(row.sweep.dir) for each in found for row in _rows(each))
    way_out = " Leave a folder out, or give each its own row: add sweep to --rows." * (len(folders) > 1)
    return LauncherError(
        f"The runs{_at(entry)} in {' and '.join(folders)} hold {what}, and the table does not choose.{way_out}"
    )
