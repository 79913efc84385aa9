"""Sweeps' records as rows of typed values. The table, the CSV, the page and `load_results` all start here."""

import functools
import math
import pickle
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ddp_launcher.errors import LauncherError
from ddp_launcher.history.replacing import is_rerun
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.configs import Config, comparable, differing_keys, read_configs
from ddp_launcher.results.objective import Winner, find_winner, objective_of, returned_value, saved_curves
from ddp_launcher.settings.keys import is_under
from ddp_launcher.store.code_versions import CodeVersions
from ddp_launcher.store.metrics import read_curves
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored, require_sweep
from ddp_launcher.store.sweep_info import SweepInfo, read_info
from ddp_launcher.store.table import Table, make_table

# Shown in place of `running` and `waiting` once the sweep's launcher is gone. No record holds these words.
KILLED, NOT_RUN = "killed", "not run"

_FIRST, _LAST = ("job", "status", "best"), ("seconds", "run", "folder", "failure")
# Where a column's values come from. If two columns have one name, the later origin adds a prefix: `logged.loss`.
_ORIGINS = ("override", "config", "returned", "logged", "search", "record", "place", "usage", "progress")
# Fields of a record that say what its job has used.
USAGE = "peak_memory_mb", "peak_gpu_memory_mb", "gpu_use_percent"
_PLAIN_NUMBER = re.compile(r"\+{0,2}([\w.]+)=(-?(?:0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?)", re.ASCII)

_Source = tuple[Any, ...]  # an origin, and the keys that lead to the value there
_CODE, _SWEEP, _SUPERSEDED = ("record", "code"), ("place", "sweep"), ("place", "superseded")
# Besides the code, what a record knows of a job's setup that its config does not show.
_SETUP = ("record", "world_size"), ("record", "variables")


@dataclass(eq=False)
class SweepJobs:
    """The jobs of one folder."""

    dir: Path
    is_live: bool
    table: Table
    damaged: Sequence[Path] = ()

    @classmethod
    def read(cls, sweep_dir: Path, *, is_live: bool) -> "SweepJobs":
        require_sweep(sweep_dir)
        stored = read_stored(sweep_dir)
        return cls(sweep_dir, is_live, make_table(stored.records, is_live=is_live), stored.damaged)

    @functools.cached_property
    def info(self) -> SweepInfo:
        return read_info(self.dir, self.table.deciding_run)

    @property
    def damage(self) -> list[str]:
        """A sentence for each record that cannot be read."""
        return [f"{path} is damaged, so its job is missing here, and may be the best." for path in self.damaged]

    @functools.cached_property
    def winners(self) -> list[Winner]:
        """One for each cell."""
        return [find_winner(cell, self.info, saved_curves(self.dir)) for cell in self.table.cells]


Search = tuple[SweepJobs, tuple[str, ...]]  # a folder, and one of its cells


@dataclass(eq=False, slots=True)
class Row:
    record: JobRecord
    sweep: SweepJobs
    cells: dict[str, Any]  # by column name; a column in which this job has no value is left out
    config: Config | None
    scores: tuple[float, ...] | None  # its objective, whatever its status
    is_superseded: bool
    competes: bool  # for its sweep's objective; False for a job of an earlier sweep in the same folder

    @property
    def search(self) -> Search | None:
        """Only the jobs of one search are compared. None for a grid's job: grids add up, also over several folders."""
        return (self.sweep, self.record.cell) if self.sweep.info.directions else None

    def get(self, name: str) -> Any:
        """A cell, or else a config value that has no column since all jobs share it."""
        return self.cells[name] if name in self.cells else (self.config or {}).get(name)


@dataclass(frozen=True)
class Results:
    sweeps: Sequence[SweepJobs]
    rows: list[Row]
    names: dict[_Source, str]  # of the columns, apart from the fixed ones
    swept: list[str]  # the overrides' keys whose values differ between jobs
    goal: SweepInfo  # empty if the sweeps have different objectives
    objectives: list[str]  # a column for each direction
    config_keys: list[str]  # all, also those without a column
    code_versions: CodeVersions

    def columns_from(self, *origins: str) -> list[str]:
        return [name for source, name in self.names.items() if source[0] in origins]

    @property
    def outputs(self) -> list[str]:
        """The columns of returned and logged values that some job has."""
        return self.columns_from("returned", "logged", "search")

    @property
    def objectives_first(self) -> list[str]:
        return sorted(self.outputs, key=lambda name: name not in self.objectives)

    @property
    def objective_names(self) -> list[str]:
        return self.goal.metrics or self.objectives

    @property
    def code(self) -> str:
        """The name of the column with the code's hash."""
        return self.names.get(_CODE, "code")

    @property
    def usage(self) -> list[str]:
        """The columns of memory and GPU use in which some job has a value."""
        return [name for name in self.columns_from("usage") if any(row.cells[name] is not None for row in self.rows)]

    @property
    def progress(self) -> list[str]:
        """The columns that exist only while some job runs: its step, the time since its progress, and its stall."""
        return self.columns_from("progress")

    def progress_figures(self, rows: Sequence[Row]) -> list[str]:
        """The `progress` columns in which one of these rows has a number."""
        return [name for name in self.progress if any(is_number(row.cells[name]) for row in rows)]

    @property
    def sweep_column(self) -> list[str]:
        return [self.names[_SWEEP]] if _SWEEP in self.names else []

    @property
    def also_differing(self) -> list[str]:
        """The columns that tell jobs apart although no override has set them."""
        has_other_code = len({row.cells[self.code] for row in self.rows if row.record.attempts}) > 1
        return [name for name in self.columns_from("record", "config") if name != self.code or has_other_code]

    @property
    def places(self) -> list[str]:
        """The columns that lead to a job where its number alone does not."""
        has_own_folders = any(row.record.folder not in (str(row.record.job), ".") for row in self.rows)
        has_runs = len({(row.sweep, row.record.run) for row in self.rows}) > len(self.sweeps)
        return self.columns_from("place") + ["run"] * has_runs + ["folder"] * has_own_folders

    @property
    def columns(self) -> list[str]:
        keys, last = self.columns_from("override", "config"), self.columns_from("record", "place", "usage", "progress")
        return list(dict.fromkeys([*self.sweep_column, *_FIRST, *keys, "value", *self.outputs, *_LAST, *last]))

    @property
    def awaited(self) -> list[str]:
        """Until a job is done, nothing tells whether jobs return a value or log their objective."""
        return [] if any(row.record.status == JobStatus.DONE for row in self.rows) else ["value", *self.objectives]

    @property
    def known(self) -> list[str]:
        """The columns that an option may name."""
        return [name for name in self.columns if name != "value" or name in self.outputs] + self.awaited

    @functools.cached_property
    def winners(self) -> dict[Search, Winner]:
        return {(sweep, winner.cell): winner for sweep in self.sweeps for winner in sweep.winners}

    def withheld(self, search: Search | None) -> str:
        """Why no winner may be named, if so."""
        winner = self.winners.get(search) if search else None
        return winner.withheld if winner else ""

    def title_of(self, search: Search | None) -> str:
        """What begins a sentence about one of several searches, as in "method=lora dataset=a: "."""
        words = [*[str(search[0].dir)] * (len(self.sweeps) > 1), *search[1]] if search else []
        return f"{' '.join(words)}: " if words else ""

    def ranked(self) -> list[Row]:
        """The jobs that compete: all winners, and then from each search's best down."""
        row_of = {row.record: row for row in self.rows}
        candidates = [each for winner in self.winners.values() for each in winner.best]
        candidates += [each for winner in self.winners.values() for each in winner.ranked]
        return list(dict.fromkeys(row_of[record] for each in candidates for record in each.records))

    def unranked(self) -> list[Row]:
        """The jobs that are done, but whose objective is missing, NaN, or readable only by unpickling."""
        return [row for row in self.rows if row.record.status == JobStatus.DONE and row.competes and not row.scores]


def tabulate(sweeps: Sequence[SweepJobs], *, with_superseded: bool = False, unpickle: bool = False) -> Results:
    rows = [row for sweep in sweeps for row in _rows_of(sweep, with_superseded)]
    parse = functools.cache(functools.partial(parse_override, OverridesParser.create()))
    found = [dict(map(parse, row.record.overrides)) for row in rows]
    overridden = {source: None for cells in found for source in cells}
    configs = [row.config for row in rows if row.config is not None]
    ignored = [key for sweep in sweeps for key in sweep.info.ignore_keys]
    from_config = [*overridden, *(("config", key) for key in differing_keys(configs) if not is_under(key, ignored))]
    from_config = [
        source for source in from_config if source in overridden or ("override", source[1]) not in overridden
    ]
    started = [row.record for row in rows if row.record.attempts]
    recorded = [source for source in _SETUP if len({getattr(each, source[1]) for each in started}) > 1]
    code_versions = CodeVersions()
    code = code_versions.labels((row.sweep.dir, row.record) for row in rows)
    has_superseded = any(row.is_superseded for row in rows)
    has_running = any(row.cells["status"] == JobStatus.RUNNING for row in rows)
    for row, cells in zip(rows, found, strict=True):
        config = row.config or {}
        cells.update(
            {source: config[source[1]] for source in from_config if source not in cells and source[1] in config}
        )
        step, metrics = _last_logged(row.record, row.sweep.dir)
        cells.update(_output_cells(row, metrics, unpickle))
        cells.update({_CODE: code.get(row.record)} | {source: getattr(row.record, source[1]) for source in recorded})
        cells.update({("usage", name): getattr(row.record, name) for name in USAGE})
        cells.update(_progress_cells(row, step) if has_running else {})
        cells.update({_SWEEP: str(row.sweep.dir)} if len(sweeps) > 1 else {})
        cells.update({_SUPERSEDED: row.is_superseded} if has_superseded else {})
    goals = {str([each.info.directions, each.info.metrics, each.info.objective]): each.info for each in sweeps}
    goal = sweeps[0].info if len(goals) == 1 else SweepInfo()
    objectives = _objective_sources(rows, found, goal)
    names = _name_columns(dict.fromkeys(source for cells in found for source in cells))
    for row, cells in zip(rows, found, strict=True):
        row.cells.update({names[source]: cell for source, cell in cells.items()})
    # A job that has not saved its config has no value for a key that only other jobs override.
    swept = [source for source in overridden if len({comparable(cells.get(source, ...)) for cells in found}) > 1]
    return Results(
        sweeps,
        rows,
        names,
        swept=[names[source] for source in (swept if len(rows) > 1 else overridden)],
        goal=goal,
        objectives=[names.get(source) or ".".join(map(str, source[1:])) or "value" for source in objectives],
        config_keys=list(dict.fromkeys(key for config in configs for key in config)),
        code_versions=code_versions,
    )


def shown_status(record: JobRecord, is_live: bool) -> str:
    without_launcher = {JobStatus.RUNNING: KILLED, JobStatus.WAITING: NOT_RUN}
    return str(record.status if is_live else without_launcher.get(record.status, record.status))


def elapsed(record: JobRecord, is_live: bool) -> float | None:
    if record.status == JobStatus.RUNNING and is_live and record.started_at:
        return max(0.0, time.time() - record.started_at)
    return record.seconds


def seconds_since_progress(record: JobRecord) -> float | None:
    """For a running job. The leader's clock may be ahead of this host's."""
    return None if record.progress_at is None else round(max(0.0, time.time() - record.progress_at), 1)


def shared_overrides(records: Sequence[JobRecord]) -> list[str]:
    """The overrides that all jobs have. Tables show them once, to leave room for the overrides that differ."""
    if len(records) < 2:
        return []
    shared = set(records[0].overrides).intersection(*(record.overrides for record in records))
    return [override for override in records[0].overrides if override in shared]


def as_float(metric: float | str) -> float:
    """A record's metric. An integer that is too large for a float is infinite."""
    try:
        return float(metric)
    except OverflowError:
        return math.inf if int(metric) > 0 else -math.inf


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _fixed_cells(record: JobRecord, is_live: bool) -> dict[str, Any]:
    return {
        "job": record.job,
        "status": shown_status(record, is_live),
        "seconds": elapsed(record, is_live),
        "run": record.run,
        "folder": record.folder,
        "failure": record.failure if record.status == JobStatus.FAILED else None,
    }


def _progress_cells(row: Row, step: int | None) -> dict[_Source, Any]:
    record, is_running = row.record, row.cells["status"] == JobStatus.RUNNING
    cells = {"step": step, "seconds_since_progress": seconds_since_progress(record), "stall": record.stall}
    return {("progress", name): cell if is_running else None for name, cell in cells.items()}


def _rows_of(sweep: SweepJobs, with_superseded: bool) -> Iterator[Row]:
    table = sweep.table
    records = [*table.jobs, *(table.superseded if with_superseded else ())]
    competing = {*table.contenders, *table.final_runs} if sweep.info.directions else set()
    best = {record for winner in sweep.winners for candidate in winner.best for record in candidate.records}
    configs = read_configs(records, sweep.dir, sweep.info.output_subdir)
    by_id = {record.id: record for record in table.superseded}
    for index, (record, config) in enumerate(zip(records, configs, strict=True)):
        if config and is_rerun(record) and record.replaces and (original := by_id.get(record.replaces[-1])):
            config = _with_original_paths(config, record, original, sweep)
        cells = _fixed_cells(record, sweep.is_live) | {"best": record in best}
        scores = objective_of(record, sweep.info, saved_curves(sweep.dir)).values if sweep.info.directions else None
        yield Row(record, sweep, cells, config, scores, index >= len(table.jobs), record in competing)


def _with_original_paths(config: Config, rerun: JobRecord, original: JobRecord, sweep: SweepJobs) -> Config:
    """A rerun's config names its own folder where the job's named the old one. That makes it no other config."""
    (before,) = read_configs([original], sweep.dir, sweep.info.output_subdir)
    redirected = (key for key, value in config.items() if f"/{rerun.folder}" in str(value))
    return config | {key: before[key] for key in redirected if before and key in before}


def _output_cells(row: Row, metrics: dict[str, float], unpickle: bool) -> dict[_Source, Any]:
    record, value = row.record, returned_value(row.record)
    if unpickle and record.value_file:
        value = _unpickle(record, jobs_dir(row.sweep.dir) / record.value_file)
    logged = {("logged", name): last for name, last in metrics.items()}
    return dict(_returned_cells(value, row.sweep.info)) | logged


def parse_override(parser: OverridesParser, override: str) -> tuple[_Source, Any]:
    # A search draws new numbers for every job, so the cache cannot help, and Hydra's parser takes 0.4 ms for each.
    if number := _PLAIN_NUMBER.fullmatch(override):
        return ("override", number[1]), float(number[2]) if number[3] or number[4] else int(number[2])
    key, has_value, written = override.partition("=")
    source = "override", key.lstrip("+")
    if not has_value:  # `~key`
        return source, True
    try:
        parsed = parser.parse_override(override)
    except HydraException:  # written for another version of Hydra
        return source, written
    return source, written if parsed.is_sweep_override() else parsed.value()


def _unpickle(record: JobRecord, path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except Exception as error:
        raise LauncherError(
            f"The value of job {record.job} cannot be loaded from {path}: {error}. "
            "Without unpickle=True, it is given as plain data or as text."
        ) from error


def _last_logged(record: JobRecord, sweep_dir: Path) -> tuple[int | None, dict[str, float]]:
    """The job's step, and each metric's last value."""
    # Until a job ends, its record is some seconds behind its metrics file. A killed job never reached its end.
    if record.attempts and record.status in (JobStatus.RUNNING, JobStatus.WAITING, JobStatus.INTERRUPTED):
        last = {name: curve[-1] for name, curve in read_curves(record.metrics_file(sweep_dir)).items()}
        step = max((step for step, _ in last.values()), default=record.step)
        return step, {name: float(value) for name, (_, value) in last.items()}
    return record.step, {name: as_float(last) for name, last in record.metrics.items()}


def _returned_cells(value: Any, info: SweepInfo) -> Iterable[tuple[_Source, Any]]:
    if isinstance(value, list | tuple) and not info.metrics and len(value) == len(info.directions) > 1:
        return [(("returned", "value", index), item) for index, item in enumerate(value)]
    return [] if value is None else _flatten(value, ("returned",))


def _flatten(value: Any, source: _Source) -> Iterator[tuple[_Source, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(item, (*source, key))
    else:
        yield source, value


def _name_columns(sources: Iterable[_Source]) -> dict[_Source, str]:
    ordered = sorted(sources, key=lambda source: (_ORIGINS.index(source[0]), source != ("returned",)))
    wanted = {source: ".".join(map(str, source[1:])) for source in ordered}
    given, all_wanted = {*_FIRST, "value", *_LAST}, set(wanted.values())
    names = {}
    for source, name in wanted.items():
        if source == ("returned",):
            name = "value"
        elif name in given:
            while name in given or name in all_wanted:
                name = f"{source[0]}.{name}"
        names[source] = name
        given.add(name)
    return names


def _objective_sources(rows: list[Row], found: list[dict[_Source, Any]], goal: SweepInfo) -> list[_Source]:
    """Where no column shows an objective, as under `objective=best`, this adds one to the cells in `found`."""
    sources = []
    for index in range(len(goal.directions)):
        place = (index,) if len(goal.directions) > 1 else ()
        source: _Source = ("returned", "value", index) if place else ("returned",)
        if goal.metrics:
            source = "returned", goal.metrics[index]
            source = source if any(source in cells for cells in found) else ("logged", goal.metrics[index])
        scored = [(cells, row.scores[index]) for row, cells in zip(rows, found, strict=True) if row.scores]
        if not all(is_number(cells.get(source)) and as_float(cells[source]) == score for cells, score in scored):
            source = "search", "objective", *place
            for cells, score in scored:
                cells[source] = score
        sources.append(source)
    return sources
