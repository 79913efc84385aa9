"""Arranging the entries: their digits, which are bold, their marks, and their differences from a baseline."""

import itertools
import math
import statistics
import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.report import text
from ddp_launcher.report.paper.caption import write_caption
from ddp_launcher.report.paper.entries import Entry, find_entries
from ddp_launcher.report.paper.request import Request
from ddp_launcher.results.configs import comparable
from ddp_launcher.results.verdict import Sample, compare, deviation, why_unmeasured

NO_NUMBER = "\N{EN DASH}"
_MOST_DIGITS, _USUAL_DIGITS = 6, 4


@dataclass(frozen=True)
class Box:
    text: str
    is_bold: bool = False
    marks: str = ""  # letters of `Sheet.notes`


@dataclass(frozen=True)
class Difference:
    value: float
    bounds: tuple[float, float] | None


@dataclass(frozen=True)
class Sheet:
    """The table as words, for every format but CSV, which takes the numbers."""

    head: list[str]
    labels: list[list[str]]  # for each row, its first columns
    boxes: list[list[Box]]  # and its others
    caption: str
    advice: str  # for the author, and not for the paper's readers
    notes: dict[str, str]  # by mark
    entries: list[Entry] = field(repr=False)
    bold: set[Entry] = field(repr=False)
    differences: dict[Entry, Difference] = field(repr=False)

    @property
    def caption_and_advice(self) -> str:
        return f"{self.caption} {self.advice}".strip()


def make_sheet(request: Request) -> Sheet:
    entries = find_entries(request)
    rows, columns = _split(entries, request.rows), _split(entries, request.cols)
    most = max(len(entry.by_seed) for entry in entries)
    counted = {entry: min(each.count for each in entry.searches) for entry in entries if entry.searches}
    for entry in entries:
        if (
            entry in counted
            and not entry.searches[0].trials[0].sweep.info.budget_s
            and counted[entry] < max(counted.values())
        ):
            entry.remarks.append(f"Trials: {counted[entry]}, where others had {max(counted.values())}.")
        if entry.is_whole and len(entry.by_seed) < most:
            entry.remarks.append(f"n={len(entry.by_seed)}, where others have n={most}.")
        if entry.by_seed and not entry.is_whole:
            entry.remarks.append("The mean lacks those runs, so it is compared with no other.")
    bold, legend = _find_bold(columns, request)
    differences = _differences(entries, request)
    if request.baseline:
        name = " ".join(f"{each.key}={each.values[0]}" for each in request.baseline)
        legend.append(f"Diff. is the difference from {name}, with a 95% interval for that one comparison.")

    letters = (
        "".join(each) for n in itertools.count(1) for each in itertools.product(string.ascii_lowercase, repeat=n)
    )
    marks: dict[str, str] = defaultdict(lambda: next(letters))
    writers, boxes = list(map(_number_writer, columns)), []
    for row in rows:
        line = []
        for column, write in zip(columns, writers, strict=True):
            found = next((each for each in row if each in column), None)
            remarks = dict.fromkeys(found.remarks if found else ["No job has these settings."])
            line.append(Box(_mean(found, write), found in bold, ",".join(marks[remark] for remark in remarks)))
            line += [Box(_difference(differences.get(found) if found else None, write))] * bool(request.baseline)
        boxes.append(line)
    titles = [" / ".join(labels(column[0], request.cols)) or request.show.name for column in columns]
    head = [*request.rows, *(each for title in titles for each in [title, *["Diff."] * bool(request.baseline)])]
    (caption, advice), notes = write_caption(entries, request, legend), {mark: remark for remark, mark in marks.items()}
    return Sheet(
        head, [labels(row[0], request.rows) for row in rows], boxes, caption, advice, notes, entries, bold, differences
    )


def labels(entry: Entry, keys: Sequence[str]) -> list[str]:
    return ["(unset)" if entry.settings[key] is ... else text.cell(entry.settings[key]) for key in keys]


def mean_and_deviation(entry: Entry) -> tuple[float | None, float | None]:
    values = list(entry.by_seed.values())
    return statistics.mean(values) if values else None, deviation(values) if len(values) > 1 else None


def _split(entries: Sequence[Entry], keys: Sequence[str]) -> list[list[Entry]]:
    parts: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in entries:
        parts[comparable([entry.settings[key] for key in keys])].append(entry)
    return list(parts.values())


def _find_bold(columns: list[list[Entry]], request: Request) -> tuple[set[Entry], list[str]]:
    bold: set[Entry] = set()
    legend = []
    for column in columns:
        entry_of = {Sample("", entry.by_seed): entry for entry in column if entry.is_whole and entry.is_confirmed}
        if len(samples := list(entry_of)) < 2:
            continue
        found = compare(samples, request.show.direction)
        best = found.ranked[0]
        if why_unmeasured(samples):
            bold |= {entry_of[each] for each in samples if each.mean == best.mean}
            legend.append("Bold: merely the best value where single or identical runs have not measured the noise.")
        else:
            bold |= {entry_of[each] for each in (best, *found.tied)}
            legend.insert(0, "Bold: the best of a column, and what these runs cannot tell from it at a risk of 5%.")
    return bold, legend


def _differences(entries: Sequence[Entry], request: Request) -> dict[Entry, Difference]:
    """Each entry's baseline is in its own column, and agrees with it in the other keys of --rows."""
    if not request.baseline:
        return {}

    def is_baseline(entry: Entry) -> bool:
        return all(
            each.holds_for(entry.settings) or labels(entry, [each.key]) == each.values[:1] for each in request.baseline
        )

    named = [each.key for each in request.baseline]
    if not any(map(is_baseline, entries)):
        asked = " ".join(f"{each.key}={each.values[0]}" for each in request.baseline)
        known = dict.fromkeys(" ".join(labels(entry, named)) for entry in entries)
        raise LauncherError(f"--baseline {asked}: no row has that. The rows have: {', '.join(known)}.")
    differences: dict[Entry, Difference] = {}
    for part in _split(entries, [key for key in (*request.rows, *request.cols) if key not in named]):
        whole = [entry for entry in part if entry.is_whole and entry.is_confirmed]
        if base := next(filter(is_baseline, whole), None):
            differences |= {entry: _subtract(entry, base) for entry in whole if entry is not base}
    return differences


def _subtract(entry: Entry, base: Entry) -> Difference:
    samples = [Sample("", entry.by_seed), Sample("", base.by_seed)]
    value = samples[0].mean - samples[1].mean
    # In the direction in which the entry leads, the lead is the difference, or its negative.
    low, high = compare(samples, "maximize" if value >= 0 else "minimize").bounds
    if not (math.isfinite(high) and low < high) or why_unmeasured(samples):
        return Difference(value, None)
    return Difference(value, (low, high) if value >= 0 else (-high, -low))


def _number_writer(column: Sequence[Entry]) -> Callable[..., str]:
    """A column has one number of decimals, which rounds its typical deviation to between 4 and 35 units."""
    means, deviations = zip(*map(mean_and_deviation, column), strict=True)

    def magnitude(values: Sequence[Any]) -> int | None:
        sizes = [abs(value) for value in values if value and math.isfinite(value)]
        return math.floor(math.log10(statistics.median_low(sizes))) if sizes else None

    size, noise = magnitude(means) or 0, magnitude([each / 0.35 for each in deviations if each])
    digits = _USUAL_DIGITS if noise is None else min(max(size - noise + 2, 3), _MOST_DIGITS)
    decimals = max(0, digits - 1 - size)

    def write(value: float, sign: str = "") -> str:
        if decimals > 7 or abs(value) >= 10**_MOST_DIGITS:
            return f"{value:{sign}.{digits - 1}e}"
        return f"{value:{sign}.{decimals}f}"

    return write


def _mean(entry: Entry | None, write: Callable[..., str]) -> str:
    numbers = [number for number in mean_and_deviation(entry) if number is not None] if entry else []
    return " ± ".join(map(write, numbers)) or NO_NUMBER


def _difference(difference: Difference | None, write: Callable[..., str]) -> str:
    if not difference:
        return ""
    bounds = ", ".join(write(end, "+") for end in difference.bounds or ())
    return write(difference.value, "+") + f" [{bounds}]" * bool(bounds)
