"""Choosing and ordering a table's rows and columns: `--where`, `--sort` and `--columns`."""

import contextlib
import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from ddp_launcher.errors import LauncherError
from ddp_launcher.results.configs import comparable
from ddp_launcher.results.rows import Results, Row, is_number, parse_override


class HasCells(Protocol):
    def get(self, name: str) -> Any: ...


AnyRow = TypeVar("AnyRow", bound=HasCells)

_WHOLE_NUMBER = re.compile(r"(?<!\d)(?<!\d\.)\d+")  # digits after a decimal point are in order as they are


@dataclass(frozen=True)
class View:
    """The options of `hydra-ddp status`."""

    where: Sequence[str] = ()
    sort: str | None = None
    descending: bool = False
    columns: Sequence[str] = ()
    every_job: bool = False


@dataclass(frozen=True)
class Condition:
    key: str
    values: list[Any]  # a row may have any of them

    def holds_for(self, row: HasCells) -> bool:
        return comparable(row.get(self.key)) in map(comparable, self.values)


def parse_conditions(conditions: Sequence[str], results: Results) -> list[Condition]:
    """A value has the type that it would have in an override, so a job's overrides can be pasted."""
    # A hash may look like a number, and so may a folder's name.
    texts = {results.code, *results.sweep_column, "folder", "failure"}
    parsed = []
    for condition in conditions:
        key, has_value, written = condition.lstrip("+").partition("=")
        if not (key and has_value):
            raise LauncherError(f"--where {condition}: write KEY=VALUE, such as status=done.")
        parsed.append(Condition(key, [written, *written.split(",")] if key in texts else _typed_values(written)))
    return parsed


def _typed_values(written: str) -> list[Any]:
    """`adam,sgd` gives each of the two, and also that whole text, which a job may have as its value."""
    parser, choices = OverridesParser.create(), []
    with contextlib.suppress(HydraException):
        if (override := parser.parse_override(f"key={written}")).is_choice_sweep():
            choices = list(override.sweep_string_iterator())
    return [parse_override(parser, f"key={each}")[1] for each in (written, *choices)]


def choose_jobs(results: Results, view: View) -> list[Row]:
    conditions = parse_conditions(view.where, results)
    check_names("--where", [each.key for each in conditions], results.known, results.config_keys)
    check_view(view, results.known, results.config_keys)
    rows = [row for row in results.rows if all(each.holds_for(row) for each in conditions)]
    return sorted_by(rows, view.sort, view.descending) if view.sort else rows


def check_view(view: View, columns: Sequence[str], config_keys: Sequence[str]) -> None:
    check_names("--sort", [view.sort] if view.sort else [], columns, config_keys)
    check_names("--columns", view.columns, columns, config_keys)


def check_names(option: str, names: Sequence[str], columns: Sequence[str], config_keys: Sequence[str] | None) -> None:
    """`config_keys` is None for an option that takes no key of the config."""
    for name in names:
        if name not in columns and name not in (config_keys or ()):
            close = difflib.get_close_matches(name, [*columns, *(config_keys or ())], n=1)
            hint = f" Did you mean {close[0]}?" if close and close[0].isprintable() else ""
            listed = ", ".join(each if each.isprintable() else repr(each) for each in dict.fromkeys(columns))
            also = " Any key of the config works too." * bool(config_keys)
            if config_keys == []:
                also = " Other keys need a saved config, and no job has one (hydra.output_subdir=null saves none)."
            raise LauncherError(f"{option} {name}: no job has that.{hint} The columns are: {listed}.{also}")


def sorted_by(rows: Sequence[AnyRow], column: str, descending: bool) -> list[AnyRow]:
    """Numbers, then text, and in either direction NaN and empty cells last."""
    numbers, words, empty = [], [], []
    for row in rows:
        cell = row.get(column)
        if cell is None or (is_number(cell) and cell != cell):
            empty.append(row)
        elif is_number(cell):
            numbers.append(row)
        else:
            words.append(row)
    numbers.sort(key=lambda row: row.get(column), reverse=descending)
    words.sort(key=lambda row: natural_order(row.get(column)), reverse=descending)
    return numbers + words + empty


def natural_order(cell: object) -> tuple[int, Any]:
    """A sort key by which numbers count by their size within lists and texts: [5, 9] before [25], vit8 before vit16."""
    if is_number(cell) and cell == cell:
        return 0, cell
    if isinstance(cell, list):
        return 1, list(map(natural_order, cell))
    return 2, _WHOLE_NUMBER.sub(lambda digits: digits[0].zfill(20), str(cell))
