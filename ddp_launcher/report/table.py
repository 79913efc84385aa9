"""The table of jobs, and the notes under it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.columns import main_outputs, shown_outputs, shown_settings
from ddp_launcher.report.layout import MOST_ROWS, Layout, name_jobs, some, units_of
from ddp_launcher.report.notes import (
    best_note,
    objective_note,
    other_code,
    other_code_note,
    packing_note,
    suspect_note,
    unranked_note,
)
from ddp_launcher.report.paper.own import render_ending
from ddp_launcher.results.rows import Results, Row, SweepJobs, shared_overrides, tabulate
from ddp_launcher.results.selection import View, choose_jobs, parse_conditions
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.table import make_table

_MOST_URGENT_ROWS = 10  # kept for urgent jobs, even if the best jobs would fill the table
_URGENT = (JobStatus.FAILED, JobStatus.SUSPECT, JobStatus.RUNNING, JobStatus.INTERRUPTED)
_BY_URGENCY = (*_URGENT, JobStatus.DONE, JobStatus.PRUNED, JobStatus.CANCELLED, JobStatus.WAITING)


def render_table(records: Sequence[JobRecord], sweep_dir: Path, *, is_live: bool, damaged: Sequence[Path] = ()) -> str:
    """What a sweep ends with. It takes the records of all the folder's runs."""
    results = tabulate([SweepJobs(sweep_dir, is_live, make_table(records, is_live=is_live), damaged)])
    return render_jobs(results, View()) + render_ending(results)


def render_jobs(results: Results, view: View) -> str:
    matching = choose_jobs(results, view)
    most = len(matching) if view.every_job else MOST_ROWS
    rows = matching[:most] if view.sort else _most_important(matching, results, most)
    layout = _lay_out(results, rows, view)
    shared = shared_overrides([row.record for row in results.rows])
    notes = [f"In all jobs: {' '.join(shared)}"] if shared else []
    if view.where:
        notes.insert(0, f"{len(results.rows) - len(matching)} more do not match {' '.join(view.where)}.")
    if view.where and not matching:
        for key in dict.fromkeys(each.key for each in parse_conditions(view.where, results)):
            notes.append(f"{key} has: {some(list(dict.fromkeys(repr(row.get(key)) for row in results.rows)))}")
    for sweep in results.sweeps:
        prefix = f"{sweep.dir}: " * (len(results.sweeps) > 1)
        notes += [prefix + note for note in _sweep_notes(sweep, results, set(matching), shared)]
    folders = shlex.join(str(sweep.dir) for sweep in results.sweeps)
    if set(layout.hidden) - set(results.usage):  # nobody misses a memory figure that they did not ask for
        notes.append(f"No room for {some(layout.hidden)}: hydra-ddp status --csv {folders}")
    if len(rows) < len(matching):
        notes.append(f"{len(matching) - len(rows)} more: hydra-ddp status --all {folders}")
    if not view.every_job and (superseded := sum(len(sweep.table.superseded) for sweep in results.sweeps)):
        notes.append(f"{superseded} more that later runs have superseded: hydra-ddp status --all {folders}")
    counts = text.count_statuses([(row.cells["status"], row.record) for row in matching])
    return layout.render([counts, *map(text.literal, notes)])


def _most_important(rows: list[Row], results: Results, most: int) -> list[Row]:
    def in_order(rows: list[Row]) -> list[Row]:
        return sorted(rows, key=lambda row: (results.sweeps.index(row.sweep), row.record.job))

    if len(rows) <= most:
        return in_order(rows)
    by_urgency = sorted(rows, key=lambda row: (not _is_stalled(row), _BY_URGENCY.index(row.record.status)))
    urgent = [row for row in by_urgency[:_MOST_URGENT_ROWS] if row.record.status in _URGENT]
    best = list(filter(set(rows).__contains__, results.ranked()))[: most - len(urgent)]
    return best + in_order([row for row in by_urgency if row not in best][: most - len(best)])


def _lay_out(results: Results, rows: list[Row], view: View) -> Layout:
    outputs, minor = shown_outputs(results), [*results.columns_from("config"), *results.usage]
    progress = results.progress_figures(rows)
    names = ["job", *results.swept, *shown_settings(results), *results.places, "status", "seconds", *progress]
    names += [*outputs, *results.usage]
    names += [view.sort] if view.sort and view.sort not in ("best", "failure") else []
    needed = {
        "job",
        *results.places,
        "status",
        "seconds",
        *progress,
        view.sort or "",
        *main_outputs(results),
    }
    if view.columns:
        names = ["job", *view.columns]
        needed = set(names)
    marked = {record for sweep in results.sweeps for record in other_code(sweep, results)}
    shown = []
    for row in rows:
        cells = {name: row.config[name] for name in names if name in row.config} if row.config else {}
        cells |= row.cells
        cells |= {name: "" for name in (results.code, "failure", *results.progress) if cells.get(name) is None}
        cells[results.code] += " !" * (row.record in marked)
        shown.append(cells)
    remarks = [_remark(row) for row in rows] if not view.columns or "failure" in names else []
    needed.add(results.code)
    return Layout(shown, names, needed, keys=results.swept, minor=minor, units=units_of(results), remarks=remarks)


def _remark(row: Row) -> tuple[str, str]:
    """What follows a job's row, and its style."""
    if _is_stalled(row):
        return f"stalled: {row.record.stall}", text.STALL_STYLE
    return row.cells["failure"] or "", "none"


def _is_stalled(row: Row) -> bool:
    return row.cells["status"] == JobStatus.RUNNING and bool(row.record.stall)


def _sweep_notes(sweep: SweepJobs, results: Results, matching: set[Row], shared: list[str]) -> list[str]:
    notes = objective_note(sweep, results)
    notes += [note for winner in sweep.winners for note in best_note(winner, sweep, results, shared)]
    notes += [*sweep.damage, *other_code_note(sweep, results)]
    rows = {row for row in matching if row.sweep is sweep and not row.is_superseded}
    notes += unranked_note([row for row in results.unranked() if row in rows])
    notes += suspect_note([row.record for row in results.rows if row in rows], sweep.dir)
    if failed := [row.record.job for row in rows if row.record.status == JobStatus.FAILED]:
        notes.append(f"Failed: {name_jobs(failed)}. See failure.txt in each job's folder.")
    if stalled := [row.record.job for row in rows if _is_stalled(row)]:
        command = f"hydra-ddp stacks {shlex.quote(str(sweep.dir))}"
        notes.append(f"Stalled: {name_jobs(stalled)}. To see each rank: {command}")
    return notes + packing_note(sweep)
