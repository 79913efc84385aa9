"""The answer for each result and direction that the reader may choose, and the verdicts on pairs of configs.

A page cannot call Python, so all are worked out beforehand. The sentences are those of `status`.
"""

import itertools
from collections import defaultdict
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
    given = dict(zip([*results.objective_names, *results.objectives], results.goal.directions * 2, strict=True))
    shared = shared_overrides([row.record for row in results.rows])
    contenders = _contenders(results, means)
    choices = []
    for name in results.objectives_first:
        column = means.name_of(name) if means else name
        if not (scored := [each for each in contenders if is_number(value := each.get(column)) and value == value]):
            continue
        answers = {}
        for way in [given[name]] if name in given else _ENDS:
            answers[way] = _answer(scored, column, way, shared)
            if means:
                answers[way]["verdicts"] = verdicts(_with_objective(means, name, way), View())
        if name not in given:
            answers[""] = _both_ends(column, answers["minimize"], answers["maximize"])
        choices.append({"name": name, "amongMeans": column, "direction": given.get(name, ""), "answers": answers})
    if means:
        _add_pairs(choices, means)
    return choices


def _contenders(results: Results, means: Means | None) -> list[Row | Group]:
    found: Sequence[Row | Group]
    if means:
        found = [group for group in means.groups if group.is_complete and group.competes]
    else:
        finals = {record for sweep in results.sweeps for record in sweep.table.final_runs}
        with_final = {row.search for row in results.rows if row.record in finals}
        done = [row for row in results.rows if row.record.status == JobStatus.DONE and (row.competes or not row.search)]
        found = [row for row in done if row.record in finals or row.search not in with_final]
    return [each for each in found if not results.withheld(each.search)]


def _answer(scored: Sequence[Row | Group], column: str, direction: str, shared: list[str]) -> dict[str, Any]:
    """A winner for each cell. The verdict is that for single runs."""
    has_means = isinstance(scored[0], Group)
    label = f"{_ENDS[direction]} " * (len(scored) > 1) + "mean " * has_means + column
    by_cell = defaultdict(list)
    for each in scored:
        by_cell[" ".join(_records(each)[0].cell)].append(each)
    winners, sentences = [], []
    for cell, rivals in by_cell.items():
        first, *others = sorted_by(rivals, column, descending=direction == "maximize")
        tied = [record for each in others if each.get(column) == first.get(column) for record in _records(each)]
        winner = describe_winner(_records(first), {label: as_float(first.get(column))}, shared, tied)
        winners.append(winner | {"name": f"{cell}: " * bool(cell) + winner["name"]})
        if others and not cell:
            lead = abs(as_float(first.get(column)) - as_float(others[0].get(column)))
            sentences = [f"It leads {name_jobs(_records(others[0]))} by {lead:.3g}. " * (not tied) + NO_NOISE]
    title = f"Best by {column}, among the {len(scored)} {'config' if has_means else 'job'}s that have finished with it"
    only = f"The only config that has finished with {column}"
    return {"title": title if len(scored) > 1 else only, "winners": winners, "verdicts": sentences}


def _both_ends(column: str, lowest: dict[str, Any], highest: dict[str, Any]) -> dict[str, Any]:
    if lowest["winners"] == highest["winners"]:  # there is only one
        return lowest | {"verdicts": []}
    title = f"Both ends of {column}. For a verdict, choose which is better"
    return {"title": title, "winners": lowest["winners"] + highest["winners"], "verdicts": []}


def _with_objective(means: Means, name: str, direction: str) -> Means:
    goal = SweepInfo(directions=[direction], metrics=[name])
    return replace(means, results=replace(means.results, goal=goal, objectives=[name]))


def _add_pairs(choices: list[dict[str, Any]], means: Means) -> None:
    pairs = list(itertools.islice(_pairs(means), _MOST_PAIRS))
    asked = [(choice, way) for choice in choices for way in choice["answers"] if way]
    # At least half goes to the objectives, which most readers ask about.
    weights = [len(asked) if choice["name"] in means.results.objectives else 1 for choice, _ in asked]
    for (choice, way), weight in zip(asked, weights, strict=True):
        judged = _with_objective(means, choice["name"], way)
        choice["answers"][way]["pairs"] = {
            rows: verdicts(replace(judged, groups=two), View())[0]
            for rows, two in pairs[: _MOST_PAIRS * weight // sum(weights)]
        }


def _pairs(means: Means) -> Iterator[tuple[str, list[Group]]]:
    """Within each cell, its first row with all others, then its second, and so on. The cells take turns."""
    by_search = defaultdict(list)
    for row, group in enumerate(means.groups):
        if group.is_complete:
            by_search[group.search].append((row, replace(group, competes=True)))  # a trial may face a finalist
    for turn in itertools.zip_longest(*(itertools.combinations(rivals, 2) for rivals in by_search.values())):
        for (row, group), (other_row, other) in filter(None, turn):
            yield f"{row},{other_row}", [group, other]


def _records(each: Row | Group) -> list[JobRecord]:
    return [row.record for row in each.rows] if isinstance(each, Group) else [each.record]
