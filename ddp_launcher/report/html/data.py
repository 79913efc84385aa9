"""All that the page shows, as strict JSON. Its parts refer to a job by its index in `rows`."""

import math
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.html.timeline import make_timeline
from ddp_launcher.report.layout import ranges
from ddp_launcher.report.means_table import verdicts
from ddp_launcher.report.notes import best_title, other_code_note
from ddp_launcher.results.means import average, own_keys
from ddp_launcher.results.rows import Results, Row, SweepJobs, is_number, shared_overrides, tabulate
from ddp_launcher.results.selection import View
from ddp_launcher.store.metrics import Curve, read_curves

_ALL_POINTS = 400_000  # shared by all curves, so that the file stays small
_FEWEST_POINTS, _MOST_POINTS = 20, 1000  # of one curve
_LONGEST_CELL = 1000
_MOST_TRACEBACKS, _LONGEST_TRACEBACK = 200, 8000


def collect(sweep_dir: Path, is_live: bool) -> dict[str, Any]:
    sweep = SweepJobs.read(sweep_dir, is_live=is_live)
    results, records = tabulate([sweep]), list(sweep.table)
    swept = [*results.swept, *results.also_differing]
    index = {row: number for number, row in enumerate(results.rows)}
    outputs = results.objectives_first
    columns = ["job", "status", *swept, *outputs, "seconds", *results.places]
    counts = Counter(row.cells["status"] for row in results.rows)
    return {
        "name": "/".join(sweep_dir.resolve().parts[1:][-2:]),  # Hydra's default folders are DATE/TIME
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
        "isLive": is_live,
        "counts": [(status, counts[status]) for status in text.STYLES if counts[status]],
        "shared": shared_overrides(records),
        "columns": columns,
        "swept": swept,
        "outputs": outputs,
        "objectives": results.objective_names,
        "rows": [_row(row, columns, len(results.objectives)) for row in results.rows],
        "ranked": [index[row] for row in results.ranked()],
        "unranked": len(results.unranked()),
        "best": _best(sweep, results),
        "notes": [*other_code_note(sweep, results), *_verdicts(results)],
        "damage": sweep.damage,
        "curves": _curves(results, sweep_dir),
        "timeline": make_timeline(records, sweep_dir, is_live),
        "failures": _failures(results.rows, sweep_dir),
    }


def _best(sweep: SweepJobs, results: Results) -> dict[str, Any] | None:
    if not (best := sweep.winner.best):
        return None
    tied = [job for each in sweep.winner.tied for job in each.jobs]
    return {"title": best_title(sweep, results), "score": _cell(best[0].values[0]), "tied": ranges(tied)}


def _verdicts(results: Results) -> list[str]:
    try:
        return verdicts(average(results, over), View()) if (over := own_keys(results)) else []
    except LauncherError:  # no job has the key
        return []


def _row(row: Row, columns: list[str], objectives: int) -> dict[str, Any]:
    cells = {name: cell for name, cell in row.cells.items() if name not in ("seconds", "code") or cell is not None}
    return {
        "cells": [_cell(cells[name]) if name in cells else None for name in columns],
        "scores": list(map(_cell, row.scores)) if row.scores else [None] * objectives,
        "isBest": row.cells["best"],
    }


def _cell(value: object) -> float | str:
    # JSON has no NaN, and JavaScript would round a long integer, such as a seed.
    if is_number(value) and (abs(value) <= 2**53 if isinstance(value, int) else math.isfinite(value)):
        return value
    written = text.cell(value)
    return written if len(written) <= _LONGEST_CELL else written[:_LONGEST_CELL] + "…"


def _curves(results: Results, sweep_dir: Path) -> list[dict[str, Any]]:
    started = [(number, row) for number, row in enumerate(results.rows) if row.record.attempts]
    found: dict[str, dict[str, Any]] = {}
    for number, row in started:
        curves = read_curves(sweep_dir / row.record.folder)
        for name, curve in curves.items():
            most = min(_MOST_POINTS, max(_FEWEST_POINTS, _ALL_POINTS // (len(started) * len(curves))))
            points = _thin(curve, most)
            metric = found.setdefault(name, {"name": name, "jobs": {}, "isThinned": False})
            metric["isThinned"] |= len(points) < len(curve)
            values = [float(f"{value:.6g}") if math.isfinite(value) else None for _, value in points]
            metric["jobs"][number] = [step for step, _ in points], values
    return sorted(found.values(), key=lambda metric: metric["name"] not in results.objective_names)


def _thin(curve: Curve, most: int) -> Curve:
    """Keeps the ends, and each stretch's lowest and highest point, so that no spike is lost."""
    if len(curve) <= most:
        return curve
    values = [value for _, value in curve]
    kept, length = {0, len(curve) - 1}, math.ceil(len(curve) / (most // 2 - 1))
    for start in range(0, len(curve), length):
        stretch = range(start, min(start + length, len(curve)))
        kept.update((min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)))
    return [curve[at] for at in sorted(kept)]


def _failures(rows: list[Row], sweep_dir: Path) -> list[dict[str, Any]]:
    """The failed jobs grouped by cause, the commonest cause first. Each group has the report of its first job."""
    causes = defaultdict(list)
    for number, row in enumerate(rows):
        if row.record.status == JobStatus.FAILED:
            causes[row.record.failure or "No cause was recorded"].append(number)
    failures: list[dict[str, Any]] = []
    for cause, numbers in sorted(causes.items(), key=lambda item: -len(item[1])):
        path = Path(rows[numbers[0]].record.folder, "failure.txt")
        report = _read_report(sweep_dir / path) if len(failures) < _MOST_TRACEBACKS else ""
        failures.append({"cause": cause, "rows": numbers, "report": report or f"See {path} in the sweep's folder."})
    return failures


def _read_report(path: Path) -> str:
    try:
        report = path.read_text(errors="replace")
    except OSError:
        return ""
    return report if len(report) <= _LONGEST_TRACEBACK else "…" + report[-_LONGEST_TRACEBACK:]
