"""What the table is asked to show: the options of `hydra-ddp table`, checked against the sweeps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.results.rows import Results, Row, is_number
from ddp_launcher.results.selection import Condition, check_names, parse_conditions

_DIRECTIONS = {"min": "minimize", "max": "maximize", "minimize": "minimize", "maximize": "maximize"}


@dataclass(frozen=True)
class Goal:
    name: str
    direction: str

    @property
    def end(self) -> str:
        return "highest" if self.direction == "maximize" else "lowest"

    def __str__(self) -> str:
        return f"{self.name}:{self.direction[:3]}"


@dataclass(frozen=True)
class Request:
    """Keys are the names of columns in `results`, or keys of the config."""

    results: Results
    rows: list[str]
    cols: list[str]
    show: Goal
    select: Goal | None
    over: list[str]  # the keys that are seeds
    baseline: list[Condition]


def make_request(
    results: Results,
    rows: Sequence[str],
    cols: Sequence[str],
    show: str,
    select: str | None = None,
    mean_over: Sequence[str] = (),
    baseline: Sequence[str] = (),
) -> Request:
    if not results.rows:
        raise LauncherError("No job has been submitted yet, so there is no table.")
    rows, cols = _keys("--rows", rows, results), _keys("--cols", cols, results)
    over = _keys("--mean-over", mean_over, results)
    for key in (named := [*rows, *cols, *over]):
        if named.count(key) > 1:
            raise LauncherError(f"{key} is named twice. It can be in only one of --rows, --cols and --mean-over.")
    own = [column_of(key, results) for sweep in results.sweeps for key in sweep.info.mean_over] or ["seed"]
    if not set(over) - set(results.columns_from("record")):  # `--mean-over code` alone names no seed
        over += [key for key in dict.fromkeys(own) if key in results.columns_from("override") and key not in named]
    return Request(
        results,
        rows,
        cols,
        _goal("--show", show, results),
        _goal("--select", select, results) if select else None,
        over,
        [_baseline(each, rows, results) for each in baseline],
    )


def column_of(key: str, results: Results) -> str:
    """An override's column has another name than its key if that is taken, as `run` is."""
    key = key.lstrip("+")
    return results.names.get(("override", key)) or results.names.get(("config", key), key)


def setting_of(rows: Sequence[Row], key: str) -> Any:
    """For rows that agree in it. `...` if they neither override it nor have saved a config with it."""
    return next((row.get(key) for row in rows if key in row.cells or key in (row.config or {})), ...)


def _keys(option: str, written: Sequence[str], results: Results) -> list[str]:
    keys = [column_of(key, results) for key in written]
    settings = [*results.columns_from("override", "config", "record"), *results.sweep_column]
    if outputs := [key for key in keys if key in results.outputs]:
        raise LauncherError(f"{option} {outputs[0]}: that is a result. Name a setting: {', '.join(settings)}.")
    check_names(option, keys, settings, results.config_keys)
    return keys


def _goal(option: str, written: str, results: Results) -> Goal:
    name, _, end = written.rpartition(":")
    direction = _DIRECTIONS.get(end.strip().lower())
    objectives = {
        metric: way
        for sweep in results.sweeps
        for metric, way in zip(sweep.info.metrics or ["value"], sweep.info.directions, strict=False)
    }
    numbers = [
        column
        for column in (*results.outputs, "seconds", *results.usage)
        if any(is_number(row.cells.get(column)) for row in results.rows)
    ]
    known = list(dict.fromkeys([*objectives, *numbers]))
    if not direction and (written in known or name not in known):
        name, direction = written, objectives.get(written)
    name = name.strip()
    if name not in known:  # a result that is named like a setting has its origin in front
        name = results.names.get(("returned", name)) or results.names.get(("logged", name), name)
    check_names(option, [name], known, None)
    if not direction:
        raise LauncherError(f"{option} {written}: say which is better, with {name}:max or {name}:min.")
    if objectives.get(name, direction) != direction:
        raise LauncherError(f"{option} {written}: the search was told to {objectives[name]} it. Write {option} {name}.")
    return Goal(name, direction)


def _baseline(written: str, rows: Sequence[str], results: Results) -> Condition:
    key, has_value, value = written.partition("=")
    if not has_value or (key := column_of(key, results)) not in rows:
        raise LauncherError(f"--baseline {written}: write KEY=VALUE, with a key of --rows: {', '.join(rows)}.")
    return Condition(key, [value, parse_conditions([f"{key}={value}"], results)[0].values[0]])
