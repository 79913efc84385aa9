"""Sentences about a sweep's best job, its code and its use of GPUs, for the table and the page."""

import glob
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.program.configs import as_override_value
from ddp_launcher.report import text
from ddp_launcher.report.layout import name_jobs, ranges
from ddp_launcher.results.gain import find_gain
from ddp_launcher.results.objective import Candidate, Winner, objective_of, ranks_by_best, saved_curves
from ddp_launcher.results.packing import suggest_packing
from ddp_launcher.results.rows import Results, Row, SweepJobs
from ddp_launcher.results.verdict import describe_bounds
from ddp_launcher.settings.keys import is_seed, key_of
from ddp_launcher.store.code_versions import redo_command
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.table import of_last_run

_MOST_PATHS = 20
# Seeds alone do not measure the luck of a search: two identical methods, tuned once each, often differ.
TUNING_LUCK = "This compares these tuned configs, and another search may find others."


def best_note(winner: Winner, sweep: SweepJobs, results: Results, shared: list[str]) -> list[str]:
    best, cell = winner.best, f"{' '.join(winner.cell)}: " if winner.cell else ""
    if not best:
        return [f"{cell}No winner is named, since {winner.withheld}."] * bool(winner.withheld)
    title = cell + best_title(winner, sweep, results)
    if len(sweep.info.directions) > 1:
        return [f"* {title}: {ranges(job for each in best for job in each.jobs)}"]
    note = f"* {title}, {text.cell(best[0].values[0], 6)}"
    if winner.tied:
        note += f" (tied with {_jobs(winner.tied)})"
    overrides = pasteable_overrides(best[0].records, shared)
    return [f"{note}: {overrides}" if overrides else note, *gain_note(winner), *edge_note(winner)]


def objective_note(sweep: SweepJobs, results: Results) -> list[str]:
    """The winner's sentence names the metric, whose own column may have another number."""
    ranks_by_it = any(ranks_by_best(record, sweep.info) for record in sweep.table.contenders)
    if not ranks_by_it or len(results.objectives) != 1 or results.objectives == sweep.info.metrics:
        return []
    return [f"{results.objectives[0]} is a job's best {sweep.info.metrics[0]}. Other columns have its last values."]


def gain_note(winner: Winner) -> list[str]:
    if (gain := find_gain(winner)) is None:
        return []
    cell = f"{' '.join(winner.cell)}: " if winner.cell else ""
    own = f"the config's own values ({_jobs([gain.own])}, with {text.cell(gain.own.values[0], 6)})"
    if not gain.amount:
        return [f"{cell}Tuning found nothing better than {own}."]
    certainty = "" if winner.is_final else " Part of that is luck, which a final round would take out."
    if gain.bounds:
        certainty = " That may be luck." * (gain.bounds[0] <= 0)
    return [f"{cell}Tuning gained {gain.amount:.3g}{describe_bounds(gain.bounds)} over {own}.{certainty}"]


def edge_note(winner: Winner) -> list[str]:
    if len(winner.best) != 1 or not (trial := winner.best[0].records[0].trial):
        return []
    if seed := next(filter(is_seed, map(key_of, trial.params)), None):
        return [f"! The search has tuned {seed}, so its winner is a lucky one. See hydra.launcher.mean_over."]
    if not trial.edges:
        return []
    cell = f" of {' '.join(winner.cell)}" if winner.cell else ""
    ends = (f"{key_of(key)}={text.cell(trial.params[key], 6)} at the {end} end" for key, end in trial.edges.items())
    return [f"! The winner{cell} has {' and '.join(ends)} of its range, so a wider range may do better."]


def how_to_compare_methods(methods: Sequence[str], seeds: Sequence[str], *, has_final_round: bool) -> str:
    seed = seeds[0] if seeds else "seed"
    options = shlex.join(["--for-each", ",".join(dict.fromkeys([*methods, seed])), "--mean-over", seed])
    overrides = shlex.join([f"{seed}=0,1,2,3,4", *["hydra.sweeper.finalists=0"] * has_final_round])
    command = f"hydra-ddp search {options} ... {overrides}"
    return f"To compare methods, give each seed a search of its own, in a new folder: {command}"


def pasteable_overrides(records: Sequence[JobRecord], shared: Sequence[str]) -> str:
    """The overrides that all these records have, apart from the `shared` ones. Quoted for a shell, and never cut."""
    of_all = (override for override in records[0].overrides if all(override in each.overrides for each in records))
    return shlex.join(override for override in of_all if override not in shared)


def best_title(winner: Winner, sweep: SweepJobs, results: Results) -> str:
    """`winner` must have a best candidate. It may be that of the sweep's jobs, or of their means."""
    info = sweep.info
    among = winner.among + " and whose records are readable" * bool(sweep.damage)
    names = info.metrics or results.objectives or ["value"] * len(info.directions)
    mean = "mean " * (len(winner.best[0].records) > 1)
    goals = [f"{_end_of(direction)} {mean}{name}" for name, direction in zip(names, info.directions, strict=True)]
    if len(goals) > 1:
        return f"Pareto front among {among} ({', '.join(goals)})"
    return f"Best among {among}: {_jobs(winner.best)}, with the {goals[0]}"


def _end_of(direction: str) -> str:
    return "highest" if direction == "maximize" else "lowest"


def other_code(sweep: SweepJobs, results: Results) -> list[JobRecord]:
    return sorted(results.code_versions.stale(sweep.dir, sweep.table.jobs), key=lambda record: record.job)


def other_code_note(sweep: SweepJobs, results: Results) -> list[str]:
    if not (stale := other_code(sweep, results)):
        return []
    labels = {
        row.record: row.cells[results.code] for row in results.rows if row.sweep is sweep and not row.is_superseded
    }
    command = redo_command(sweep.dir, stale, labels)
    return [f"! Ran other code than later jobs: {ranges(record.job for record in stale)}. To redo them: {command}"]


def unranked_note(rows: Sequence[Row]) -> list[str]:
    if not rows:
        return []
    record, sweep = rows[0].record, rows[0].sweep
    problem = objective_of(record, sweep.info, saved_curves(sweep.dir)).problem
    return [f"Not ranked: {name_jobs([row.record.job for row in rows])}. For job {record.job}, {problem}."]


def suspect_note(records: Sequence[JobRecord], sweep_dir: Path) -> list[str]:
    """The cause, and both ways out."""
    if not (suspects := [record for record in records if record.status is JobStatus.SUSPECT and record.suspect_files]):
        return []
    paths = list(dict.fromkeys(path for record in suspects for path in record.suspect_files))
    listed = ",".join(as_override_value(glob.escape(path)) for path in paths[:_MOST_PATHS])
    setting = f'"hydra.launcher.shared_files=[{listed}]"'
    if not re.fullmatch(r"[\w./,'= -]*", listed):  # the shell would not leave it alone within double quotes
        setting = shlex.quote(setting[1:-1])
    resume, reason = f"hydra-ddp resume {shlex.quote(str(sweep_dir))}", next(iter(suspects[0].suspect_files.values()))
    return [
        f"Suspect: {name_jobs([record.job for record in suspects])}. Job {suspects[0].job} {reason}.",
        f"If that is a mistake, save into ${{hydra:runtime.output_dir}}, and run such jobs again: {resume}",
        f"If jobs share it on purpose, this keeps their results: {resume} {setting}",
    ]


def packing_note(sweep: SweepJobs) -> list[str]:
    if not (packing := suggest_packing(of_last_run(sweep.table.jobs))):
        return []
    return [
        f"No job took more than {packing.memory_percent}% of a GPU's memory, or kept it busy for more than "
        f"{packing.use_percent}% of the time. To run more at once: "
        f"hydra.launcher.jobs_per_device={packing.jobs_per_device}"
    ]


def _jobs(candidates: list[Candidate]) -> str:
    return name_jobs([job for each in candidates for job in each.jobs])
