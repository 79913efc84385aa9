"""The table of means: a row for each config, from the jobs that differ only in a key such as the seed."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.configs import comparable
from ddp_launcher.results.objective import mean_of, saved_curves, winner_among
from ddp_launcher.results.rows import Results, Row, Search, as_float, is_number
from ddp_launcher.results.selection import Condition, View, check_names, check_view, parse_conditions, sorted_by
from ddp_launcher.results.verdict import deviation
from ddp_launcher.settings.keys import is_under

_FIXED = ("status", "best", "n", "jobs")


@dataclass(eq=False)
class Group:
    """The repeats of one config."""

    by_seed: dict[Hashable, Row]  # a seed here is the values of all keys that the mean is over
    cells: dict[str, Any]
    is_complete: bool  # all its repeats are done. A mean of only some would favour configs that crash on hard seeds.
    competes: bool

    @property
    def rows(self) -> list[Row]:
        return list(self.by_seed.values())

    @property
    def search(self) -> Search | None:
        return next(iter(self.by_seed.values())).search

    def get(self, name: str) -> Any:
        return self.cells[name] if name in self.cells else (self.rows[0].config or {}).get(name)


@dataclass(frozen=True)
class Means:
    results: Results
    over: list[str]
    groups: list[Group]  # search by search; from the best down if there is an objective, else in job order
    keys: list[str]  # the columns that say which config a row has
    outputs: list[str]  # the columns of the jobs' table that have a mean
    is_final: bool  # the groups that compete are a search's finalists

    def by_search(self) -> dict[Search | None, "Means"]:
        """The parts within which configs are compared."""
        parts = _by_search(group for group in self.groups if group.competes) or {None: []}
        return {
            search: replace(self, groups=groups, is_final=any(each.rows[0].record.is_final_run for each in groups))
            for search, groups in parts.items()
        }

    def name_of(self, column: str) -> str:
        """A column of the jobs' table has its origin in front here if its name is taken, as in `override.n`."""
        return _name_among_means(column, self.results)

    @property
    def own_outputs(self) -> list[str]:
        """Those outputs that the jobs have returned or logged, unlike their time and memory."""
        return [name for name in self.outputs if name in self.results.outputs]

    @property
    def columns(self) -> list[str]:
        outputs = [f"{name}{part}" for name in map(self.name_of, self.outputs) for part in ("", ".std")]
        return [*map(self.name_of, self.keys), "status", "best", "n", *outputs, "jobs"]


def choose_groups(means: Means, view: View) -> list[Group]:
    """In an order by a result, a config with only some of its repeats comes after the others, whatever its mean."""
    check_view(view, [*means.columns, *means.results.awaited], means.results.config_keys)
    if not view.sort:
        return means.groups
    ordered = sorted_by(means.groups, view.sort, view.descending)
    is_result = view.sort.removesuffix(".std") in map(means.name_of, means.outputs)
    return sorted(ordered, key=lambda group: is_result and not (group.is_complete and group.competes))


def own_keys(results: Results) -> list[str]:
    """What the sweeps have repeated by themselves: `hydra.launcher.mean_over`, and a final round's seeds."""
    finalists = defaultdict(list)
    for row in results.rows:
        if row.record.is_final_run:
            finalists[row.sweep, row.record.run, row.record.first_job].append(row)
    varied = [key for key in results.columns_from("override") if any(_varies(key, each) for each in finalists.values())]
    return list(dict.fromkeys([*(key for sweep in results.sweeps for key in sweep.info.mean_over), *varied]))


def average(results: Results, over: Sequence[str], where: Sequence[str] = (), *, every_job: bool = False) -> Means:
    """After a final round it has only that round's jobs, unless `every_job` asks for the search's trials too."""
    over = [key.lstrip("+") for key in over]
    settings = results.columns_from("override", "config", "record")
    if results.rows:
        check_names("--mean-over", over, settings, results.config_keys)
    outputs = [name for name in results.objectives_first if any(is_number(row.cells.get(name)) for row in results.rows)]
    outputs += ["seconds", *results.usage]
    for_jobs, for_groups = _split_conditions(where, results, outputs)
    rows = [row for row in results.rows if all(each.holds_for(row) for each in for_jobs)]

    finals = {record for sweep in results.sweeps for record in sweep.table.final_runs}
    with_final = {row.search for row in rows if row.record in finals}
    trials = {row for row in rows if row.search in with_final and row.record not in finals}
    rows = [row for row in rows if every_job or row not in trials]

    part_of_seed = {*over, *_set_by_config_groups(results, over)}
    ignored = [key for sweep in results.sweeps for key in sweep.info.ignore_keys]
    keys = [name for name in settings if name not in part_of_seed and not is_under(name, ignored)]
    submitted = Counter(
        (row.sweep, row.record.first_job, row.competes) for row in results.rows if not row.is_superseded
    )
    groups = []
    for by_seed in _find_repeats(rows, results, over, keys):
        first = next(iter(by_seed.values()))
        planned = first.record.trial.repeats if first.record.trial and not first.is_superseded else 0
        missing = max(0, planned - submitted[first.sweep, first.record.first_job, first.competes])
        cells = _cells(list(by_seed.values()), missing, results, keys, outputs)
        competes = (first.competes or not first.search) and not first.is_superseded and first not in trials
        groups.append(Group(by_seed, cells, cells["status"] == JobStatus.DONE, competes))
    groups = [group for search, rivals in _by_search(groups).items() for group in _rank(rivals, search, results)]
    groups = [group for group in groups if all(each.holds_for(group) for each in for_groups)]
    started = [row for row in rows if row.record.attempts]
    overridden = results.columns_from("override")
    shown = [name for name in (*results.columns_from("place"), *keys) if name in overridden or _varies(name, started)]
    return Means(results, over, groups, shown, outputs, is_final=with_final >= results.winners.keys())


def _split_conditions(
    where: Sequence[str], results: Results, outputs: list[str]
) -> tuple[list[Condition], list[Condition]]:
    """Those for jobs, and those for rows of means. Among jobs, status=done would hide the repeats that have failed."""
    outcomes = [*_FIXED, *(f"{_name_among_means(name, results)}{part}" for name in outputs for part in ("", ".std"))]
    settings = [*results.columns_from("override", "config", "record", "place"), "job", "run", "folder"]
    of_jobs = {_name_among_means(name, results): name for name in settings}
    conditions = parse_conditions(where, results)
    check_names("--where", [each.key for each in conditions], [*of_jobs, *outcomes], results.config_keys)
    for_jobs = [
        Condition(of_jobs.get(each.key, each.key), each.values) for each in conditions if each.key not in outcomes
    ]
    return for_jobs, [each for each in conditions if each.key in outcomes]


def _set_by_config_groups(results: Results, over: list[str]) -> set[str]:
    """A mean over a config group, such as `data=fold1,fold2`, is also over the config values that its options set.

    One run reads one version of the config files, so between its jobs only their overrides can change a value.
    """
    if not any(key in results.columns_from("override") and key not in results.config_keys for key in over):
        return set()
    others = [key for key in results.columns_from("override") if key not in over]
    alike = defaultdict(list)
    for row in results.rows:
        if row.config is not None:
            alike[row.sweep, row.record.run, _values(row, others)].append(row)
    return {key for key in results.columns_from("config") if any(_varies(key, rows) for rows in alike.values())}


def _find_repeats(rows: list[Row], results: Results, over: list[str], keys: list[str]) -> list[dict[Hashable, Row]]:
    overridden = [key for key in results.columns_from("override") if key in keys]
    has_own_groups = set(over) == set(own_keys(results))

    def asked_for(row: Row) -> Hashable:
        overrides = (each.lstrip("+") for each in row.record.overrides)
        return row.sweep, frozenset(each for each in overrides if each.partition("=")[0] not in over)

    # A job that has saved no config yet, or has failed before it could, belongs to the config that its overrides give.
    stand_ins = {asked_for(row): row for row in sorted(rows, key=lambda row: row.record.run) if _has_setup(row)}

    def config_of(row: Row) -> Hashable:
        if has_own_groups and (trial := row.record.trial) and trial.repeats > 1:
            return row.sweep, trial.search, trial.first_job, row.competes
        like = row if _has_setup(row) else stand_ins.get(asked_for(row), row)
        # Without saved configs, only the jobs of one run are known to have read the same config files.
        run = (like.sweep, like.record.run) if like.config is None else None
        values = _values(like, keys if _has_setup(like) else overridden)
        return values, run, row.record.is_final_run, row.competes, row.search

    configs = {row: (config_of(row), row.is_superseded) for row in rows}
    # Several folders add up if they have run other seeds of a config. If they have run the same seeds, they stay apart.
    sweeps_with = defaultdict(set)
    for row in rows:
        sweeps_with[configs[row], _values(row, over)].add(row.sweep)
    apart = {config for (config, _), sweeps in sweeps_with.items() if len(sweeps) > 1}
    groups: dict[Hashable, dict[Hashable, Row]] = defaultdict(dict)
    seen: Counter[Hashable] = Counter()
    for row in rows:
        config, seed = (configs[row], configs[row] in apart and row.sweep), _values(row, over)
        seen[config, seed] += 1  # the same seed again is no independent repeat, so it begins another row
        groups[config, seen[config, seed]][seed] = row
    return list(groups.values())


def _has_setup(row: Row) -> bool:
    return row.config is not None or row.record.status == JobStatus.DONE


def _cells(rows: list[Row], missing: int, results: Results, keys: list[str], outputs: list[str]) -> dict[str, Any]:
    done = [row for row in rows if row.record.status == JobStatus.DONE]
    statuses = Counter(row.cells["status"] for row in rows) + Counter(missing=missing)
    status = ", ".join(f"{count} {name}" if len(statuses) > 1 else name for name, count in statuses.items())
    cells = {"status": status, "best": False, "n": len(done), "jobs": [row.record.job for row in rows]}
    like = next(filter(_has_setup, rows), rows[0])
    cells.update({_name_among_means(key, results): like.cells[key] for key in keys if key in like.cells})
    for name in results.columns_from("place"):
        places = list(dict.fromkeys(row.cells[name] for row in rows))
        cells[name] = places[0] if len(places) == 1 else " ".join(places)
    for column in outputs:
        found = [row.cells.get(column) for row in done]
        if any(map(is_number, found)):
            if column in results.columns_from("usage"):  # a job that was not measured says nothing about its config
                found = list(filter(is_number, found))
            values = [as_float(value) if is_number(value) else math.nan for value in found]
            name, (mean,) = _name_among_means(column, results), mean_of([(value,) for value in values])
            cells[name] = mean
            if len(values) > 1:
                cells[f"{name}.std"] = deviation(values)
    return cells


def _by_search(groups: Iterable[Group]) -> dict[Search | None, list[Group]]:
    parts: dict[Search | None, list[Group]] = {}
    for group in groups:
        parts.setdefault(group.search, []).append(group)
    return parts


def _rank(groups: list[Group], search: Search | None, results: Results) -> list[Group]:
    """Marks the best of one search, and puts its groups in order."""
    if search is None:
        return groups
    group_of = {group.rows[0].record: group for group in groups}
    contenders = [[row.record for row in group.rows] for group in groups if group.competes and group.is_complete]
    winner = winner_among(contenders, search[0].info, saved_curves(search[0].dir))
    for candidate in winner.best if not results.withheld(search) else ():
        group_of[candidate.records[0]].cells["best"] = True
    return list(dict.fromkeys([*(group_of[each.records[0]] for each in (*winner.best, *winner.ranked)), *groups]))


def _name_among_means(column: str, results: Results) -> str:
    if column in ("n", "jobs") or (column.endswith(".std") and column.removesuffix(".std") in results.outputs):
        return next(f"{source[0]}.{name}" for source, name in results.names.items() if name == column)
    return column


def _values(row: Row, keys: Iterable[str]) -> Hashable:
    return tuple(comparable(row.get(key)) for key in keys)


def _varies(key: str, rows: Iterable[Row]) -> bool:
    return len({comparable(row.get(key)) for row in rows}) > 1
