"""Sentences about a sweep's best job, its code and its use of GPUs, for the table and the page."""

import shlex
from collections.abc import Sequence

from ddp_launcher.report import text
from ddp_launcher.report.layout import name_jobs, ranges
from ddp_launcher.results.objective import Candidate, Winner
from ddp_launcher.results.packing import suggest_packing
from ddp_launcher.results.rows import Results, Row, SweepJobs
from ddp_launcher.store.records import JobRecord, current_jobs


def best_note(sweep: SweepJobs, results: Results, shared: list[str]) -> list[str]:
    best = sweep.winner.best
    if not best:
        return []
    title = best_title(sweep.winner, sweep, results)
    if len(sweep.info.directions) > 1:
        return [f"* {title}: {ranges(job for each in best for job in each.jobs)}"]
    note = f"* {title}, {text.cell(best[0].values[0], 6)}"
    if sweep.winner.tied:
        note += f" (tied with {_jobs(sweep.winner.tied)})"
    overrides = pasteable_overrides(best[0].records, shared)
    return [f"{note}: {overrides}" if overrides else note]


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


def other_code(sweep: SweepJobs, results: Results) -> list[Row]:
    """The jobs whose code was not that of the sweep's latest job. Records of earlier releases do not say."""
    known = [row for row in results.rows if row.sweep is sweep and row.record.code and row.record.attempts]
    latest = max(known, key=lambda row: row.record.started_at or 0, default=None)
    return [row for row in known if latest and row.record.code != latest.record.code]


def other_code_note(sweep: SweepJobs, results: Results) -> list[str]:
    stale = [row.record for row in other_code(sweep, results) if not row.is_superseded]
    if not stale:
        return []
    which = "them" if len({record.code for record in stale}) == 1 else "those of one version"
    rerun = f"hydra-ddp rerun {shlex.quote(str(sweep.dir))} --where {results.code}={stale[0].code} --replace"
    return [f"! Ran other code than the latest job: {ranges(record.job for record in stale)}. To redo {which}: {rerun}"]


def packing_note(sweep: SweepJobs) -> list[str]:
    if not (packing := suggest_packing(current_jobs(sweep.table))):
        return []
    return [
        f"No job took more than {packing.memory_percent}% of a GPU's memory, or kept it busy for more than "
        f"{packing.use_percent}% of the time. To run more at once: "
        f"hydra.launcher.jobs_per_device={packing.jobs_per_device}"
    ]


def _jobs(candidates: list[Candidate]) -> str:
    return name_jobs([job for each in candidates for job in each.jobs])
