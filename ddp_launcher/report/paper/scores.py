"""Reading a run's results: the one that selects, and the one that is shown, at the step that was selected."""

import math
from collections import Counter
from dataclasses import dataclass

from ddp_launcher.report.paper.request import Goal, Request
from ddp_launcher.results.objective import ranks_by_best
from ddp_launcher.results.rows import Results, Row, as_float, is_number
from ddp_launcher.store.metrics import Curve, Curves, read_curves


@dataclass(frozen=True)
class Score:
    value: float | None
    rule: str = ""  # how it was read, for the caption
    remark: str = ""  # why it has no value, or was not read by the usual rule, as in "gave no accuracy"


def selecting_value(row: Row, select: Goal, results: Results) -> float:
    """The returned value, or else the best one that was logged. NaN if there is none."""
    origin, metric = _source(select.name, results)
    if origin == "logged" and (best := _best(_points(_curves(row).get(metric, [])), select)):
        return best[1]
    return as_float(value) if is_number(value := row.cells.get(select.name)) else math.nan


def shown_score(row: Row, request: Request) -> Score:
    """For a run that is done."""
    score, name = _read(row, request), request.show.name
    if score.value is None:
        return Score(None, remark=score.remark or f"gave no {name}")
    return score if math.isfinite(score.value) else Score(None, remark=f"gave {score.value} as {name}")


def objective_of_search(row: Row) -> Goal | None:
    info = row.sweep.info
    return Goal((info.metrics or ["value"])[0], info.directions[0]) if info.directions else None


def _read(row: Row, request: Request) -> Score:
    name, objective = request.show.name, objective_of_search(row)
    by = request.select or (objective if ranks_by_best(row.record, row.sweep.info) else None)
    origin, metric = _source(name, request.results)
    curves = _curves(row) if by or origin == "logged" else Curves()
    selecting = _source(by.name, request.results)[1] if by else ""
    steps = _points(curves.get(selecting, [])) if by else {}
    if objective and name == objective.name and len(steps) < 2:
        return Score(row.scores[0] if row.scores else None)
    if objective and name == objective.name:  # it may have been returned too
        origin = "logged"
    if origin != "logged":
        return Score(as_float(value) if is_number(value := row.cells.get(name)) else None)
    shown = _points(curves.get(metric, []))
    if len(shown) < 2:
        return Score(as_float(value) if is_number(value := row.cells.get(name)) else None)
    if not by or len(steps) < 2:
        return Score(as_float(row.cells[name]) if name in row.cells else None, f"A run counts with its last {name}.")
    if not curves.share_steps(metric, selecting):
        return Score(None, remark=f"logged {name} and {by.name} unequally often, and with no step to match them by")
    rule = f"A run counts with its {name} at the step of its {by.end} {by.name}."
    if name == by.name:
        rule = f"A run counts with its {by.end} {name}."
    if not (best := _best({step: value for step, value in steps.items() if step in shown}, by)):
        return Score(None, remark=f"logged {name} at no step that has a {by.name}")
    remark = f"logged no {name} at the selected step, so the best step that has both is taken"
    return Score(shown[best[0]], rule, remark * (best != _best(steps, by)))


def _source(column: str, results: Results) -> tuple[str, str]:
    """Where a column's values come from, and the name that they have there."""
    source = next((source for source, name in results.names.items() if name == column), ("", column))
    return source[0], ".".join(map(str, source[1:]))


def _curves(row: Row) -> Curves:
    return read_curves(row.record.metrics_file(row.sweep.dir))


def _points(curve: Curve) -> dict[tuple[int, int], float]:
    """By step, and by the number of later points at that step, since a script may log several times in an epoch."""
    later, points = Counter(step for step, _ in curve), {}
    for step, value in curve:
        later[step] -= 1
        points[step, later[step]] = float(value)
    return points


def _best(points: dict[tuple[int, int], float], by: Goal) -> tuple[tuple[int, int], float] | None:
    """The first of equal values."""
    choose = max if by.direction == "maximize" else min
    numbers = [point for point in points.items() if not math.isnan(point[1])]
    return choose(numbers, key=lambda point: point[1], default=None)
