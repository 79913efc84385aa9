"""The answer for each result and direction that the reader may choose, and the verdicts on pairs of configs.

A page cannot call Python, so all are worked out beforehand. The sentences are those of `status`.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report.html.answer import NO_NOISE, describe_winner, name_jobs
from ddp_launcher.report.means_table import verdicts
from ddp_launcher.results.means import Group, Means
from ddp_launcher.results.rows import Results, Row, as_float, is_number, shared_overrides
from ddp_launcher.results.selection import View, sorted_by
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo

_ENDS = {"minimize": "lowest", "maximize": "highest"}
_MOST_PAIRS = 2000  # of all choices together, since each takes a call of SciPy


def make_choices(results: Results, means: Means | None) -> list[dict[str, Any]]:
    """A result's `answers` are by direction. Where the sweep gives none, that for "" has both ends and no verdict."""
    if results.withheld:
        return []
    directions = results.goal.directions
    given = dict(zip([*results.objective_names, *results.objectives], directions * 2, strict=True))
    shared = shared_overrides([row.record for row in results.rows])
    contenders = _contenders(results, means)
    choices = []
    for name in results.objectives_first:
        column = means.name_of(name) if means else name
        if not (scored := [each for each in contenders if is_number(value := each.get(column)) and value == value]):
            continue
        ways = [given[name]] if name in given else list(_ENDS)
        answers = {way: _answer(scored, column, way, means, shared) for way in ways}
        if name not in given:
            answers[""] = _both_ends(column, answers["minimize"], answers["maximize"])
        choices.append({"name": name, "amongMeans": column, "direction": given.get(name, ""), "answers": answers})
    if means:
        _add_pairs(choices, means)
    return choices


def _contenders(results: Results, means: Means | None) -> Sequence[Row | Group]:
    if means:
        return [group for group in means.groups if group.is_complete and group.competes]
    finals = {record for sweep in results.sweeps for record in sweep.table.final_runs}
    done = [row for row in results.rows if row.record.status == JobStatus.DONE]
    return [row for row in done if (row.record in finals if finals else row.competes or not results.goal.directions)]


def _answer(
    scored: Sequence[Row | Group], column: str, direction: str, means: Means | None, shared: list[str]
) -> dict[str, Any]:
    first, *others = sorted_by(scored, column, descending=direction == "maximize")
    tied = [record for each in others if each.get(column) == first.get(column) for record in _records(each)]
    label = f"{_ENDS[direction]} " * bool(others) + "mean " * bool(means) + column
    title = f"Best by {column}, among the {len(scored)} {'config' if means else 'job'}s that have finished with it"
    sentences = _verdicts(means, column, direction) if means else []
    if others and not means:
        lead = abs(as_float(first.get(column)) - as_float(others[0].get(column)))
        sentences = [f"It leads {name_jobs(_records(others[0]))} by {lead:.3g}. " * (not tied) + NO_NOISE]
    return {
        "title": title if others else f"The only config that has finished with {column}",
        "winners": [describe_winner(_records(first), {label: as_float(first.get(column))}, shared, tied)],
        "verdicts": sentences,
    }


def _both_ends(column: str, lowest: dict[str, Any], highest: dict[str, Any]) -> dict[str, Any]:
    if lowest["winners"] == highest["winners"]:  # there is only one
        return lowest | {"verdicts": []}
    title = f"Both ends of {column}. For a verdict, choose which is better"
    return {"title": title, "winners": lowest["winners"] + highest["winners"], "verdicts": []}


def _add_pairs(choices: list[dict[str, Any]], means: Means) -> None:
    """The table's first rows are compared with all others, as far as `_MOST_PAIRS` reaches."""
    asked = [(choice, way) for choice in choices for way in choice["answers"] if way]
    # Half goes to the objectives, which most readers ask about.
    weights = [len(asked) if choice["name"] in means.results.objectives else 1 for choice, _ in asked]
    for (choice, way), weight in zip(asked, weights, strict=True):
        pairs = itertools.islice(_pairs(means), _MOST_PAIRS * weight // sum(weights))
        choice["answers"][way]["pairs"] = {rows: _verdicts(two, choice["amongMeans"], way)[0] for rows, two in pairs}


def _pairs(means: Means) -> Iterator[tuple[str, Means]]:
    finished = [(row, replace(group, competes=True)) for row, group in enumerate(means.groups) if group.is_complete]
    for (row, group), (other_row, other) in itertools.combinations(finished, 2):
        yield f"{row},{other_row}", replace(means, groups=[group, other], is_final=False)


def _verdicts(means: Means, column: str, direction: str) -> list[str]:
    """As for a grid, since `status` judges a search by its objective alone."""
    as_grid = replace(means, results=replace(means.results, goal=SweepInfo(), objectives=[]))
    return verdicts(as_grid, View(sort=column, descending=direction == "maximize"))


def _records(each: Row | Group) -> list[JobRecord]:
    return [row.record for row in each.rows] if isinstance(each, Group) else [each.record]
