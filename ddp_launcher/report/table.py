"""The table of a sweep's jobs. It is laid out here, since rich's own table takes seconds for thousands of rows."""

import itertools
import re
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.writer import is_terminal
from ddp_launcher.results.rows import Results, Row, describe_damage, is_number, shared_overrides, tabulate
from ddp_launcher.store.records import JobRecord

_MOST_ROWS = 30
_MOST_URGENT_ROWS = 10  # kept for urgent jobs, even if the best jobs would fill the table
_MOST_COLUMNS = 40
_MOST_LISTED = 20
_PIPE_WIDTH = 200
_GAP = "  "
_URGENT = (JobStatus.FAILED, JobStatus.RUNNING, JobStatus.INTERRUPTED)
_BY_URGENCY = (*_URGENT, JobStatus.DONE, JobStatus.PRUNED, JobStatus.CANCELLED, JobStatus.WAITING)
# A float's digits and a column's greatest width, tried in turn until the table fits. Each width holds any float.
_SQUEEZES = ((6, 120), (6, 40), (6, 24), (4, 16), (4, 11))


@dataclass(frozen=True)
class _Column:
    name: str
    head: list[str]  # the heading's lines
    cells: list[str]
    width: int
    is_numeric: bool

    def pad(self, cell: str) -> str:
        space = " " * (self.width - cell_len(cell))
        return space + cell if self.is_numeric else cell + space


def render_table(
    records: Sequence[JobRecord],
    sweep_dir: Path,
    *,
    is_live: bool,
    every_job: bool = False,
    sort: str | None = None,
    descending: bool = False,
) -> str:
    on_terminal = is_terminal(sys.stdout)
    console = Console(force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH, highlight=False)
    results = tabulate(records, sweep_dir, is_live=is_live)
    if sort:
        rows = results.sorted_by(sort, descending)[: None if every_job else _MOST_ROWS]
    else:
        rows = _choose_rows(results, len(records) if every_job else _MOST_ROWS)
    columns, hidden = _fit_columns(results, rows, sort, console.width)
    shared = shared_overrides(records)
    notes = [f"In all jobs: {' '.join(shared)}"] if shared else []
    damage = describe_damage(sweep_dir)
    notes += _best_notes(results, shared, " among the readable jobs" if damage else "") + damage
    if unranked := results.unranked():
        notes.append(f"Not ranked, since their objective is no plain number: {_some(_ranges(unranked))}.")
    if failed := [record.job for record in records if record.status == JobStatus.FAILED]:
        notes.append(f"Failed: {_some(_ranges(failed))}. See failure.txt in each job's folder.")
    folder = shlex.quote(str(sweep_dir))
    if hidden:
        notes.append(f"No room for {_some(hidden)}: hydra-ddp status --csv {folder}")
    if len(rows) < len(records):
        notes.append(f"{len(records) - len(rows)} more: hydra-ddp status --all {folder}")
    with console.capture() as capture:
        console.print(Segments(_draw(columns, rows, console)), end="", crop=False)
        for line in (text.counts(records, is_live), *map(text.literal, notes)):
            console.print(line, soft_wrap=True)
    return "".join(line.rstrip() + "\n" for line in capture.get().splitlines())


def _choose_rows(results: Results, most: int) -> list[Row]:
    if len(results.rows) <= most:
        return sorted(results.rows, key=lambda row: row.record.job)
    by_urgency = sorted(results.rows, key=lambda row: _BY_URGENCY.index(row.record.status))
    urgent = [row for row in by_urgency[:_MOST_URGENT_ROWS] if row.record.status in _URGENT]
    best = results.ranked()[: most - len(urgent)]
    others = [row for row in by_urgency if row not in best][: most - len(best)]
    return best + sorted(others, key=lambda row: row.record.job)


def _fit_columns(results: Results, rows: list[Row], sort: str | None, width: int) -> tuple[list[_Column], list[str]]:
    """The columns that fit, and the names of the columns that are left out."""
    outputs = results.objectives_first
    names = ["job", *results.swept, *results.places, "status", "seconds", *outputs]
    if sort and sort not in (*names, "best", "failure"):
        names.append(sort)
    needed = {"job", *results.places, "status", "seconds", sort, *results.objectives, *outputs[:1]}
    spare = [name for name in names if name not in needed]  # dropped from the right if the table is too wide
    kept = needed.union(spare[:_MOST_COLUMNS])
    for digits, most_width in _SQUEEZES:
        columns = {name: _make_column(name, rows, digits, most_width) for name in names if name in kept}
        if _total_width(list(columns.values())) <= width:
            break
    while spare and _total_width(list(columns.values())) > width:
        columns.pop(spare.pop(), None)
    return list(columns.values()), [name for name in names if name not in columns]


def _total_width(columns: list[_Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _make_column(name: str, rows: list[Row], digits: int, most_width: int) -> _Column:
    if name == "job":
        cells = [f"{'* ' * row.cells['best']}{row.record.job}" for row in rows]
    elif name == "seconds":
        cells = [text.duration(row.cells[name]) for row in rows]
    else:
        cells = [text.escape(text.cell(row.cells[name], digits)) if name in row.cells else "" for row in rows]
        cells = [_shorten(cell, most_width) for cell in cells]
    head = ["time"] if name == "seconds" else _fold_name(text.escape(name), most_width)
    is_numeric = any(is_number(row.cells.get(name)) for row in rows)
    return _Column(name, head, cells, max(map(cell_len, head + cells)), is_numeric)


def _shorten(cell: str, width: int) -> str:
    """Cuts out the middle, since paths and names often differ only at their ends."""
    if cell_len(cell) <= width:
        return cell
    half = (width - 1) // 2
    return chop_cells(cell[:width], half)[0] + "…" + chop_cells(cell[: -width - 1 : -1], half)[0][::-1]


def _fold_name(name: str, width: int) -> list[str]:
    lines = [""]
    for word in re.split(r"(?<=[._/])", _shorten(name, 4 * width)):
        if lines[-1] and cell_len(lines[-1] + word) > width:
            lines.append("")
        lines[-1] += word
    return [piece for line in lines for piece in chop_cells(line, width)] or [""]


def _draw(columns: list[_Column], rows: list[Row], console: Console) -> Iterator[Segment]:
    bold = Style(bold=True)
    for line in range(-max(len(column.head) for column in columns), 0):
        heads = (column.pad(column.head[line] if -line <= len(column.head) else "") for column in columns)
        yield from (Segment(_GAP.join(heads).rstrip(), bold), Segment.line())
    yield Segment(("-" if console.options.ascii_only else "─") * _total_width(columns) + "\n")
    at = [column.name for column in columns].index("status")
    for index, row in enumerate(rows):
        cells = [column.pad(column.cells[index]) + _GAP for column in columns]
        before, after = "".join(cells[:at]), "".join(cells[at + 1 :]).rstrip()
        style = bold if row.cells["best"] else None
        yield Segment(before, style)
        yield Segment(cells[at], Style.parse(text.STYLES[row.cells["status"]]))
        yield Segment(after, style)
        if row.cells["failure"]:
            yield Segment(_place_failure(row.cells["failure"], cell_len(before + cells[at] + after), console.width))
        yield Segment.line()


def _place_failure(failure: str, used: int, width: int) -> str:
    """Beside its row if there is room, else below it."""
    cause = text.escape(failure if len(failure) <= 120 else failure[:117] + "...")
    if used + cell_len(_GAP + cause) <= width:
        return _GAP + cause
    return "".join(f"\n     {line}" for line in textwrap.wrap(cause, max(20, width - 5)))


def _best_notes(results: Results, shared: list[str], among: str) -> list[str]:
    best = [row for row in results.rows if row.cells["best"]]
    if not best:
        return []
    goals = [
        f"{'highest' if direction == 'maximize' else 'lowest'} {name}"
        for name, direction in zip(results.objectives, results.directions, strict=True)
    ]
    if len(goals) > 1:
        return [f"* Pareto front{among} ({', '.join(goals)}): {_some(_ranges([row.record.job for row in best]))}"]
    record, (score,) = best[0].record, best[0].scores
    # The overrides are not shortened, so that they can be pasted into a command.
    overrides = shlex.join(override for override in record.overrides if override not in shared)
    note = f"* Best{among}: job {record.job}, with the {goals[0]}, {text.cell(score, 6)}"
    return [f"{note}: {overrides}" if overrides else note]


def _some(items: list[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + " and more" * (len(items) > _MOST_LISTED)


def _ranges(numbers: list[int]) -> list[str]:
    """[1, 2, 3, 7] is `1-3` and `7`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return [str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans]
