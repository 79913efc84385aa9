"""`optimization_results.yaml`, which holds a search's winner."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ddp_launcher.history.aside import EARLIER
from ddp_launcher.program.configs import as_literal
from ddp_launcher.results.gain import find_gain
from ddp_launcher.results.objective import Candidate, Winner
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.results.verdict import interval
from ddp_launcher.system.files import write_atomically

log = logging.getLogger(__name__)

_RESULTS_FILE = "optimization_results.yaml"


def describe(winner: Winner) -> dict[str, Any]:
    """In the form of Hydra's Optuna sweeper, with some more keys."""
    results: dict[str, Any] = {"name": "optuna"}
    best = winner.best[0]
    if len(best.values) > 1:
        solutions = [{"params": _params(each), "values": list(each.values), "jobs": each.jobs} for each in winner.best]
        return {**results, "solutions": solutions, "among": winner.among}
    results.update(best_params=_params(best), best_value=best.values[0], best_jobs=best.jobs, among=winner.among)
    if winner.tied:
        results["tied_jobs"] = [job for each in winner.tied for job in each.jobs]
    if winner.is_final and (bounds := interval([score for (score,) in best.scores], among=len(winner.ranked))):
        results["interval"] = list(map(float, bounds))
    if (trial := best.records[0].trial) and trial.edges:
        results["at_edge"] = trial.edges
    if gain := find_gain(winner):
        results.update(own_jobs=gain.own.jobs, gain=gain.amount)
        results.update({"gain_interval": list(map(float, gain.bounds))} if gain.bounds else {})
    return results


def write(winners: Sequence[Winner], sweep_dir: Path) -> None:
    """Takes each cell's, of which one at least has a best candidate."""
    results = {"name": "optuna", "cells": list(map(_of_cell, winners))} if winners[0].cell else describe(winners[0])
    write_atomically(sweep_dir / _RESULTS_FILE, OmegaConf.to_yaml(OmegaConf.create(_literal(results))).encode())


def refresh(sweep_dir: Path) -> None:
    """Rewrites the results file from the records on disk, if a search's results have changed since it ended."""
    sweep = SweepJobs.read(sweep_dir, is_live=False)
    is_search = any(record.trial for record in sweep.table.contenders)
    if is_search and any(winner.best for winner in sweep.winners):
        write(sweep.winners, sweep_dir)
        # Only now: it imports rich, which draws a random number, and the script's seeds are captured before that.
        from ddp_launcher.report.notes import best_note

        results = tabulate([sweep])
        for winner in sweep.winners:
            for note in best_note(winner, sweep, results, shared=[]):
                log.info(note.removeprefix("* "))
    elif is_search:
        move_aside(sweep_dir, (sweep.table.deciding_run or 0) + 1)


def move_aside(sweep_dir: Path, run: int) -> None:
    if (old := sweep_dir / _RESULTS_FILE).exists():
        (sweep_dir / EARLIER).mkdir(exist_ok=True)
        old.rename(sweep_dir / EARLIER / f"before-run-{run}-{_RESULTS_FILE}")


def _of_cell(winner: Winner) -> dict[str, Any]:
    """A cell without a winner has only its overrides."""
    results = describe(winner) if winner.best else {}
    return {"cell": list(winner.cell), **{key: value for key, value in results.items() if key != "name"}}


def _params(candidate: Candidate) -> dict[str, Any]:
    return next((record.trial.params for record in candidate.records if record.trial), {})


def _literal(value: Any) -> Any:
    """So that `OmegaConf.load` gives a drawn text back as it is, also if it holds `${`."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_literal, value))
    return as_literal(value) if isinstance(value, str) else value
