"""Fitting rows of cells to the screen. We lay them out here, since rich's table takes seconds for thousands of rows."""

import itertools
import re
import sys
import textwrap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from ddp_launcher.report import text
from ddp_launcher.report.writer import is_terminal
from ddp_launcher.results.rows import Results, is_number
from ddp_launcher.system.shortening import shorten_apart

Cells = Mapping[str, Any]  # by column name, with `best` and `status`
# For a column with a unit: its heading, and a function that writes a value with that unit.
Units = Mapping[str, tuple[str, Callable[[float], str]]]

MOST_ROWS = 30
_MOST_COLUMNS = 40
_MOST_LISTED = 20
_PIPE_WIDTH = 200
_GAP = "  "
# A float's digits and a column's greatest width, tried in turn until the table fits. Each width holds any float.
_SQUEEZES = ((6, 120), (6, 40), (6, 24), (4, 16), (4, 11))
_LONGEST_REMARK = 160
_UNITS: Units = {
    "peak_memory_mb": ("peak RAM", text.size),
    "peak_gpu_memory_mb": ("peak VRAM", text.size),
    "gpu_use_percent": ("GPU use", "{:.0f}%".format),
    "step": ("step", str),
    "seconds_since_progress": ("progress", text.ago),
}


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


class Layout:
    """The first column gets the star. Columns that are not `needed` are dropped from the right until the rest fit."""

    def __init__(
        self,
        rows: Sequence[Cells],
        names: Iterable[str],
        needed: Collection[str],
        *,
        keys: Collection[str],
        minor: Collection[str],
        units: Units,
        remarks: Sequence[tuple[str, str]] = (),
    ) -> None:
        """`keys` tell the rows apart: their values stay distinct, and move below the row if their column is dropped.

        `minor` columns are dropped first. `remarks` has a text and its style for each row, such as why its job failed.
        """
        on_terminal = is_terminal(sys.stdout)
        self._console = Console(force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH, highlight=False)
        self._rows, names = rows, list(dict.fromkeys(names))
        spare = sorted((name for name in names if name not in needed), key=set(minor).__contains__)
        kept = {*needed, *keys, *spare[:_MOST_COLUMNS]}
        extras = units.keys() & spare  # such as memory; the job's own values are not squeezed to make room for them
        for squeeze in _SQUEEZES:
            made = {
                name: _make_column(name, rows, squeeze, name == names[0], name in keys, units)
                for name in names
                if name in kept
            }
            if _total_width([made[name] for name in made if name not in extras]) <= self._console.width:
                break
        columns = dict(made)
        while spare and _total_width(list(columns.values())) > self._console.width:
            columns.pop(spare.pop(), None)
        self._columns, self._remarks = list(columns.values()), remarks
        self._moved = [made[name] for name in made if name in keys and name not in columns]
        self.hidden = [name for name in names if name not in columns and name not in keys]

    def render(self, notes: Iterable[Text]) -> str:
        with self._console.capture() as capture:
            self._console.print(Segments(self._draw()), end="", crop=False)
            for note in notes:
                self._console.print(note, soft_wrap=True)
        return "".join(line.rstrip() + "\n" for line in capture.get().splitlines())

    def _draw(self) -> Iterator[Segment]:
        columns, width, bold = self._columns, self._console.width, Style(bold=True)
        for line in range(-max(len(column.head) for column in columns), 0):
            heads = (column.pad(column.head[line] if -line <= len(column.head) else "") for column in columns)
            yield from (Segment(_GAP.join(heads).rstrip(), bold), Segment.line())
        yield Segment(("-" if self._console.options.ascii_only else "─") * _total_width(columns) + "\n")
        at = next((at for at, column in enumerate(columns) if column.name == "status"), len(columns))
        for index, row in enumerate(self._rows):
            cells = [column.pad(column.cells[index]) + _GAP for column in columns]
            before, status, after = "".join(cells[:at]), "".join(cells[at : at + 1]), "".join(cells[at + 1 :]).rstrip()
            style = bold if row["best"] else None
            yield Segment(before, style)
            yield Segment(status, Style.parse(text.STYLES.get(row["status"], "yellow")))  # or repeats of mixed statuses
            yield Segment(after, style)
            used = cell_len(before + status + after)
            if moved := [f"{text.escape(each.name)}={each.cells[index]}" for each in self._moved if each.cells[index]]:
                yield Segment(_below(" ".join(moved), width), style)
                used = width
            if self._remarks and self._remarks[index][0]:
                remark, colour = self._remarks[index]
                yield Segment(_place_remark(remark, used, width), Style.parse(colour))
            yield Segment.line()


def some(items: Sequence[str]) -> str:
    return ", ".join(items[:_MOST_LISTED]) + " and more" * (len(items) > _MOST_LISTED)


def ranges(numbers: Iterable[int]) -> str:
    """[1, 2, 3, 7] is `1-3, 7`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return some([str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans])


def name_jobs(numbers: Sequence[int]) -> str:
    return f"job{'s' * (len(numbers) > 1)} {ranges(numbers)}"


def _total_width(columns: list[_Column]) -> int:
    return sum(column.width for column in columns) + len(_GAP) * (len(columns) - 1)


def _make_column(
    name: str, rows: Sequence[Cells], squeeze: tuple[int, int], has_star: bool, is_key: bool, units: Units
) -> _Column:
    digits, most_width = squeeze
    if name in units:
        title, write = units[name]
        head, cells = [title], [write(row[name]) if is_number(row.get(name)) else "" for row in rows]
    else:
        head = _fold_name(text.escape(name), most_width)
        cells = [text.escape(text.cell(row[name], digits)) if name in row else "" for row in rows]
        if is_key:
            exact = [text.escape(text.cell(row[name])) if name in row else "" for row in rows]
            rounded = dict(zip(exact, cells, strict=True))
            short = shorten_apart(exact, lambda cell: _shorten(rounded.get(cell, cell), most_width))
            cells = [short[cell] for cell in exact]
        elif name != "status":
            cells = [_shorten(cell, most_width) for cell in cells]
    if has_star:
        cells = ["* " * row["best"] + cell for row, cell in zip(rows, cells, strict=True)]
    is_numeric = has_star or any(is_number(row.get(name)) for row in rows)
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


def _place_remark(remark: str, used: int, width: int) -> str:
    """Beside its row if there is room, else below it."""
    remark = text.escape(remark if len(remark) <= _LONGEST_REMARK else remark[: _LONGEST_REMARK - 3] + "...")
    return _GAP + remark if used + cell_len(_GAP + remark) <= width else _below(remark, width)


def _below(words: str, width: int) -> str:
    return "".join(f"\n     {line}" for line in textwrap.wrap(words, max(20, width - 5), break_on_hyphens=False))


def units_of(results: Results) -> Units:
    """By the name that each column has in these results."""
    named = {
        name: _UNITS.get(source[1]) for source, name in results.names.items() if source[0] in ("usage", "progress")
    }
    return {"seconds": ("time", text.duration)} | {name: unit for name, unit in named.items() if unit}
