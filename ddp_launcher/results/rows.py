"""A sweep's records as rows of typed values. The table, the CSV, the page and `load_results` all start here."""

import contextlib
import copy
import functools
import json
import math
import operator
import pickle
import re
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store import records as stored
from ddp_launcher.store.metrics import read_curves
from ddp_launcher.store.records import JobRecord, current_jobs, damaged_records, read_sweep
from ddp_launcher.store.sweep_info import SweepInfo, read_info

# Shown in place of `running` and `waiting` once the sweep's launcher is gone. No record holds these words.
KILLED, NOT_RUN = "killed", "not run"

_FIRST, _LAST = ("job", "status", "best"), ("seconds", "run", "folder", "failure")
# Where a column's values come from. If two columns have one name, the later origin adds a prefix: `logged.loss`.
_ORIGINS = ("override", "returned", "logged")
_PLAIN_NUMBER = re.compile(r"\+{0,2}([\w.]+)=(-?(?:0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?)", re.ASCII)

_Source = tuple[Any, ...]  # an origin, and the keys that lead to the value there


@dataclass(eq=False, slots=True)
class Row:
    record: JobRecord
    cells: dict[str, Any]  # by column name; a column in which this job has no value is left out
    scores: list[float | None] = field(default_factory=list)  # for each objective, whatever the job's status
    competes: bool = False  # False for a job of an earlier sweep in the same folder
    loss: tuple[float, ...] | None = None  # the scores, signed so that lower is better; only if done or pruned


@dataclass(frozen=True)
class Results:
    rows: list[Row]
    keys: list[str]  # the columns of all overrides
    swept: list[str]  # the keys whose values differ between jobs
    outputs: list[str]  # the columns of returned and logged values that some job has
    objectives: list[str]  # a column for each direction
    directions: list[str]

    @property
    def places(self) -> list[str]:
        """The `run` and `folder` columns, where a job's number alone does not lead to the job."""
        has_own_folders = any(row.record.folder not in (str(row.record.job), ".") for row in self.rows)
        return ["run"] * (len({row.record.run for row in self.rows}) > 1) + ["folder"] * has_own_folders

    @property
    def objectives_first(self) -> list[str]:
        return sorted(self.outputs, key=lambda name: name not in self.objectives)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*_FIRST, *self.keys, "value", *self.outputs, *_LAST]))

    def ranked(self) -> list[Row]:
        """From the best down. Pruned jobs come last, since their scores are from an earlier step."""
        scored = (row for row in self.rows if row.loss)
        return sorted(scored, key=lambda row: (not row.cells["best"], row.record.status == JobStatus.PRUNED, row.loss))

    def unranked(self) -> list[int]:
        """The jobs that are done, but whose objective is missing, NaN, or readable only by unpickling."""
        done = (row for row in self.rows if row.record.status == JobStatus.DONE and row.competes)
        return [row.record.job for row in done if self.directions and not row.loss]

    def sorted_by(self, column: str, descending: bool) -> list[Row]:
        """Numbers, then text, and in either direction NaN and empty cells last."""
        # Until a job is done, nothing tells whether jobs return a value or log their objective.
        awaited = [] if any(row.record.status == JobStatus.DONE for row in self.rows) else ["value", *self.objectives]
        known = dict.fromkeys([*_FIRST, *self.keys, *self.outputs, *awaited, *_LAST])
        if column not in known:
            names = ", ".join(name if name.isprintable() else repr(name) for name in known)
            raise LauncherError(f"--sort {column}: no job has that. The columns are: {names}.")
        numbers, words, empty = [], [], []
        for row in self.rows:
            cell = row.cells.get(column)
            if cell is None or (is_number(cell) and cell != cell):
                empty.append(row)
            elif is_number(cell):
                numbers.append(row)
            else:
                words.append(row)
        numbers.sort(key=lambda row: row.cells[column], reverse=descending)
        words.sort(key=lambda row: str(row.cells[column]), reverse=descending)
        return numbers + words + empty


def load_results(sweep_dir: Path, *, is_live: bool, unpickle: bool = False) -> list[dict[str, Any]]:
    records = [record for record in read_sweep(sweep_dir) if not record.replaced]
    results = tabulate(records, sweep_dir, is_live=is_live, unpickle=unpickle)
    for note in describe_damage(sweep_dir):
        warnings.warn(note, stacklevel=3)  # the caller of `ddp_launcher.load_results`
    empty = dict.fromkeys(results.columns)
    return [empty | row.cells for row in results.rows]


def tabulate(records: Sequence[JobRecord], sweep_dir: Path, *, is_live: bool, unpickle: bool = False) -> Results:
    info = read_info(sweep_dir)
    parse = functools.cache(functools.partial(_parse_override, OverridesParser.create()))
    shared = set(shared_overrides(records))
    current = set(map(id, current_jobs(records)))
    rows, found = [], []
    swept: set[_Source] = set()
    for record in records:
        value, logged = _plain_value(record), _last_metrics(record, sweep_dir)
        row = Row(record, _fixed_cells(record, is_live), _scores(value, logged, info), id(record) in current)
        if unpickle and record.status == JobStatus.DONE and record.value_file:
            value = _unpickle(record, stored.jobs_dir(sweep_dir) / record.value_file)
        cells = dict(map(parse, record.overrides))
        swept.update(parse(override)[0] for override in record.overrides if override not in shared)
        cells.update(_returned_cells(value, info))
        cells.update({("logged", name): last for name, last in logged.items()})
        rows.append(row)
        found.append(cells)
    names = _name_columns(dict.fromkeys(source for cells in found for source in cells))
    for row, cells in zip(rows, found, strict=True):
        row.cells.update({names[source]: cell for source, cell in cells.items()})
    _mark_best(rows, info.directions)
    return Results(
        rows,
        keys=[name for source, name in names.items() if source[0] == "override"],
        swept=[name for source, name in names.items() if source in swept],
        outputs=[name for source, name in names.items() if source[0] != "override"],
        objectives=_objective_columns(names, info),
        directions=info.directions,
    )


def describe_damage(sweep_dir: Path) -> list[str]:
    """A sentence for each record that cannot be read."""
    return [
        f"{path} is damaged, so its job is missing here, and may be the best." for path in damaged_records(sweep_dir)
    ]


def shown_status(record: JobRecord, is_live: bool) -> str:
    without_launcher = {JobStatus.RUNNING: KILLED, JobStatus.WAITING: NOT_RUN}
    return str(record.status if is_live else without_launcher.get(record.status, record.status))


def elapsed(record: JobRecord, is_live: bool) -> float | None:
    if record.status == JobStatus.RUNNING and is_live and record.started_at:
        return max(0.0, time.time() - record.started_at)
    return record.seconds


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
        "best": False,
        "seconds": elapsed(record, is_live),
        "run": record.run,
        "folder": record.folder,
        "failure": record.failure if record.status == JobStatus.FAILED else None,
    }


def _parse_override(parser: OverridesParser, override: str) -> tuple[_Source, Any]:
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


def _plain_value(record: JobRecord) -> Any:
    if record.status != JobStatus.DONE:
        return None
    if record.plain_value is not None:
        # Earlier releases stored values of any depth. One that is too deep to copy would also be too deep to show.
        with contextlib.suppress(ValueError, RecursionError):
            return copy.deepcopy(json.loads(record.plain_value))
    return record.value_text if record.value_file else record.value


def _unpickle(record: JobRecord, path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except Exception as error:
        raise LauncherError(
            f"The value of job {record.job} cannot be loaded from {path}: {error}. "
            "Without unpickle=True, it is given as plain data or as text."
        ) from error


def _last_metrics(record: JobRecord, sweep_dir: Path) -> dict[str, float]:
    # A record gets its metrics at the job's end, which a killed job never reached.
    if record.attempts and record.status in (JobStatus.RUNNING, JobStatus.WAITING, JobStatus.INTERRUPTED):
        return {name: float(curve[-1][1]) for name, curve in read_curves(sweep_dir / record.folder).items()}
    return {name: as_float(last) for name, last in record.metrics.items()}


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


def _objective_columns(names: dict[_Source, str], info: SweepInfo) -> list[str]:
    if info.metrics:
        return [names.get(("returned", name)) or names.get(("logged", name), name) for name in info.metrics]
    if len(info.directions) == 1:
        return ["value"]
    return [names.get(("returned", "value", index), f"value.{index}") for index in range(len(info.directions))]


def _scores(value: Any, logged: dict[str, float], info: SweepInfo) -> list[float | None]:
    if info.metrics:
        returned = value if isinstance(value, dict) else {}
        found = [returned.get(name, logged.get(name)) for name in info.metrics]
    else:
        found = value if isinstance(value, list) else [value]
    if len(found) != len(info.directions):
        return [None] * len(info.directions)
    return [score if is_number(score) and score == score else None for score in found]


def _mark_best(rows: list[Row], directions: list[str]) -> None:
    signs = [-1 if direction == "maximize" else 1 for direction in directions]
    ranked = []
    for row in rows:
        scores = [score for score in row.scores if score is not None]
        if row.record.status in (JobStatus.DONE, JobStatus.PRUNED) and row.competes and 0 < len(scores) == len(signs):
            row.loss = tuple(map(operator.mul, signs, scores))
            if row.record.status == JobStatus.DONE:
                ranked.append((row.loss, row))
    ranked.sort(key=operator.itemgetter(0))
    front: list[tuple[float, ...]] = []
    for loss, row in ranked[:1] if len(signs) == 1 else ranked:
        # After sorting, only an earlier job can beat this job. With two objectives, the front's last job decides that.
        rivals = front[-1:] if len(signs) == 2 else front
        if not any(rival != loss and all(map(operator.le, rival, loss)) for rival in rivals):
            front.append(loss)
            row.cells["best"] = True
