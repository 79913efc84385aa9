"""The table of jobs and the table of configs, column by column, each with the two orders that `status --sort` gives."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.columns import repeating_outputs
from ddp_launcher.report.html.answer import job_numbers, name_jobs
from ddp_launcher.report.html.secrets import is_secret_name
from ddp_launcher.report.layout import MOST_ROWS
from ddp_launcher.report.notes import pasteable_overrides
from ddp_launcher.results.means import Group, Means, choose_groups
from ddp_launcher.results.rows import Results, Row, is_number, shared_overrides
from ddp_launcher.results.selection import View, sorted_by

# A number, a text, nothing, or the spelling of a value that JavaScript has no exact form for.
Cell = float | str | dict[str, str] | None

_LONGEST_RESULT = 1000


def jobs_table(results: Results) -> dict[str, Any]:
    rows, shared = results.rows, shared_overrides([row.record for row in results.rows])
    index = {row: number for number, row in enumerate(rows)}
    objectives = [name for name in results.objectives if name in results.outputs]
    left_out = {*objectives, *repeating_outputs(results)}
    others = [name for name in results.outputs if name not in left_out] + ["seconds", *results.usage]
    settings = [*results.swept, *results.also_differing]
    progress = results.progress_figures(rows)
    # Values from config files come after the results, since one config group may bring many of them.
    shown = ["job", "status", *objectives, *results.swept, *progress, *others, *settings, *results.places]
    best_first = results.ranked() if len(rows) > MOST_ROWS else []  # as in `status`
    return {
        "noun": "job",
        "rows": [_row([row], row.cells["status"], row.cells["best"], index, shared) for row in rows],
        "order": [index[row] for row in dict.fromkeys([*best_first, *rows])],
        "columns": _columns(rows, results.columns, results, settings, lambda *order: sorted_by(rows, *order)),
        "shown": list(dict.fromkeys(shown)),
        "swept": [*results.swept, "job"],
        "settings": settings,
        "objectives": objectives,
        "results": [*objectives, *others],
        "spreads": [],
    }


def configs_table(means: Means) -> dict[str, Any]:
    results, groups = means.results, means.groups
    shared = shared_overrides([row.record for row in results.rows])
    index = {row: number for number, row in enumerate(results.rows)}
    settings = [means.name_of(key) for key in means.keys if key in (*results.swept, *results.also_differing)]
    swept = [means.name_of(key) for key in means.keys if key in results.swept]
    objectives = [means.name_of(name) for name in results.objectives if name in means.outputs]
    left_out = {*results.objectives, *repeating_outputs(results)}
    others = [means.name_of(name) for name in means.outputs if name not in left_out]
    spreads = {name: f"{name}.std" for name in map(means.name_of, means.own_outputs)}

    def with_spreads(names: list[str]) -> list[str]:
        return [each for name in names for each in (name, spreads.get(name)) if each]

    def sort(name: str, descending: bool) -> list[Group]:
        return choose_groups(means, View(sort=name, descending=descending))

    shown = ["jobs", "status", *with_spreads(objectives), *swept, "n", *with_spreads(others), *settings]
    return {
        "noun": "finalist" if means.is_final and all(group.competes for group in groups) else "config",
        "over": means.over,
        "rows": [_row(group.rows, _status(group), group.cells["best"], index, shared) for group in groups],
        "order": list(range(len(groups))),
        "columns": _columns(groups, means.columns, results, settings, sort),
        "shown": list(dict.fromkeys(shown)),
        "swept": swept,
        "settings": settings,
        "objectives": objectives,
        "results": [*objectives, *others],
        "spreads": list(spreads.items()),
    }


def shared_config(results: Results) -> list[tuple[str, Cell]]:
    """The values that have no column since all saved configs share them. As in `status`, a filter may name them."""
    config, columns = next((row.config for row in results.rows if row.config), {}), set(results.columns)
    return [
        (key, _cell(value, None)) for key, value in config.items() if key not in columns and not is_secret_name(key)
    ]


def _row(jobs: list[Row], status: str, is_best: bool, index: dict[Row, int], shared: list[str]) -> dict[str, Any]:
    records = [row.record for row in jobs]
    return {
        "name": name_jobs(records),
        "label": job_numbers(records),
        "jobs": [index[row] for row in jobs],
        "cell": " ".join(records[0].cell),
        "status": status,
        "isBest": is_best,
        "hasConfig": bool(jobs[0].config),
        "overrides": pasteable_overrides(records, shared),
    }


def _status(group: Group) -> str:
    """For its colour: a config is done only if all its repeats are."""
    statuses = [row.cells["status"] for row in group.rows]
    return str(next((status for status in statuses if status != JobStatus.DONE), JobStatus.DONE))


def _columns(
    rows: Sequence[Row | Group],
    names: Sequence[str],
    results: Results,
    settings: Collection[str],
    sort: Callable[[str, bool], Sequence[Row | Group]],
) -> list[dict[str, Any]]:
    index = {row: number for number, row in enumerate(rows)}
    columns = []
    for name in names:
        values = [row.get(name) for row in rows]
        most = _LONGEST_RESULT if name in results.outputs else None
        if is_secret_name(name) and name in results.columns_from("override", "config"):  # only text can be hidden
            values = [str(value) if is_number(value) else value for value in values]
        cells = [
            None if value is None and not (name in settings and name in row.cells) else _cell(value, most)
            for row, value in zip(rows, values, strict=True)
        ]
        column = {"name": name, "cells": cells, "isText": name in (results.code, "folder", "failure")}
        for key, descending in (("ascending", False), ("descending", True)):
            column[key] = [index[row] for row in sort(name, descending)]
        columns.append(column)
    return columns


def _cell(value: object, most: int | None) -> Cell:
    # JSON has no NaN, and JavaScript would round a long integer, such as a seed.
    if is_number(value) and (abs(value) <= 2**53 if isinstance(value, int) else math.isfinite(value)):
        return value
    written = text.cell(value)
    written = written[:most] + "…" if most and len(written) > most else written
    return written if isinstance(value, str) else {"spelling": written}
