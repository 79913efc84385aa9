"""What the page opens with: the winner, its overrides, and how sure its lead is."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ddp_launcher.report import layout, text
from ddp_launcher.report.means_table import verdicts
from ddp_launcher.report.notes import best_title, edge_note, gain_note, pasteable_overrides, unranked_note
from ddp_launcher.results.means import Means
from ddp_launcher.results.objective import saved_curves, winner_among
from ddp_launcher.results.rows import Results, SweepJobs, shared_overrides
from ddp_launcher.results.selection import View
from ddp_launcher.store.record import JobRecord

NO_NOISE = (
    "Single runs are compared, so noise was not measured. "
    "To measure it, sweep over seeds, and add hydra.launcher.mean_over=seed to the sweep "
    "or --mean-over seed to hydra-ddp report."
)


def make_answer(sweep: SweepJobs, results: Results, means: Means | None) -> dict[str, Any]:
    shared = shared_overrides(sweep.table.jobs)
    title = "No winner: no config has finished with a number that it returned or logged"
    winners: list[dict[str, Any]] = []
    if sweep.info.for_each:
        title, winners = f"The winner for each {' and '.join(sweep.info.for_each)}", _of_cells(sweep, results, shared)
    elif sweep.info.directions:  # else the reader chooses: see choices.py
        title, winners = _best(sweep, results, means, shared)
    is_comparison = bool(winners) and not sweep.info.for_each and max(len(winners), len(sweep.winners[0].ranked)) > 1
    sentences = [_lead(sweep) + NO_NOISE] if is_comparison else []
    if means and sweep.info.directions:
        sentences = verdicts(means, View())
    sentences += [
        note.removeprefix("! ") for winner in sweep.winners for note in (*gain_note(winner), *edge_note(winner))
    ]
    sentences += unranked_note(results.unranked())
    return {
        "title": title,
        "hasObjective": bool(sweep.info.directions),
        "winners": winners,
        "shared": shlex.join(shared),
        "verdicts": [sentence.removeprefix("* ") for sentence in sentences],  # the star is the terminal's legend
    }


def name_jobs(records: Sequence[JobRecord]) -> str:
    return f"job{'s' * (len(records) > 1)} {job_numbers(records)}"


def job_numbers(records: Sequence[JobRecord]) -> str:
    """Short also where a config's jobs lie far apart, as when the seed is swept first."""
    numbers = sorted(record.job for record in records)
    listed = layout.ranges(numbers)
    return listed if listed.count(",") < 3 else f"{numbers[0]}, {numbers[1]}, … {numbers[-1]}"


def _best(
    sweep: SweepJobs, results: Results, means: Means | None, shared: list[str]
) -> tuple[str, list[dict[str, Any]]]:
    """One winner, or all of the Pareto front. With repeats it is that of the means, and not the luckiest job."""
    (winner,) = sweep.winners
    if winner.withheld:
        return f"No winner is named, since {winner.withheld}", []
    if means:
        contenders = [[row.record for row in each.rows] for each in means.groups if each.competes and each.is_complete]
        winner = winner_among(contenders, sweep.info, saved_curves(sweep.dir))
        if means.is_final:
            winner = replace(winner, among=winner.among.replace("config", "finalist"))
    if not winner.best:
        return "No winner: no config has run to its end with an objective", []
    title, names = best_title(winner, sweep, results), results.objective_names
    winners = [
        describe_winner(each.records, dict(zip(names, each.values, strict=True)), shared, tied=[])
        for each in sorted(winner.best, key=lambda each: each.loss)
    ]
    if len(sweep.info.directions) > 1:
        return title, winners
    tied = [record for each in winner.tied for record in each.records]
    return title, [winners[0] | {"name": f"tied with {name_jobs(tied)}" if tied else ""}]  # the title has its jobs


def _of_cells(sweep: SweepJobs, results: Results, shared: list[str]) -> list[dict[str, Any]]:
    winners = []
    for winner in sweep.winners:
        cell = " ".join(winner.cell)
        for each in winner.best:
            scores = dict(zip(results.objective_names, each.values, strict=True))
            winners.append(
                describe_winner(each.records, scores, shared, tied=[]) | {"name": f"{cell}: {name_jobs(each.records)}"}
            )
        if not winner.best:
            why = winner.withheld or "no config has run to its end with an objective"
            winners.append({"name": f"{cell}: no winner, since {why}", "scores": [], "overrides": ""})
    return winners


def describe_winner(
    records: Sequence[JobRecord], scores: dict[str, float], shared: list[str], tied: Sequence[JobRecord]
) -> dict[str, Any]:
    return {
        "name": name_jobs(records) + f" (tied with {name_jobs(tied)})" * bool(tied),
        "scores": [(name, text.cell(score, 6)) for name, score in scores.items()],
        "overrides": pasteable_overrides(records, shared),
    }


def _lead(sweep: SweepJobs) -> str:
    finished = [each for each in sweep.winners[0].ranked if not each.is_pruned]
    if len(sweep.info.directions) != 1 or len(finished) < 2 or sweep.winners[0].tied:
        return ""
    best, runner_up = finished[:2]
    return f"It leads {name_jobs(runner_up.records)} by {runner_up.loss[0] - best.loss[0]:.3g}. "
