"""The learning curves of jobs, and the mean curves of configs, thinned so that the page stays small."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.means import Group
from ddp_launcher.results.rows import Results, Row
from ddp_launcher.results.verdict import deviation
from ddp_launcher.store.metrics import Curve, read_curves

Point = tuple[float, ...]  # a step, a value, and for a mean its standard deviation

_ALL_POINTS = 400_000  # shared by the curves of all jobs
_FEWEST_POINTS, _MOST_POINTS = 20, 1000  # of one curve


def collect_curves(results: Results, groups: Sequence[Group]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For the table of jobs and for that of configs: an entry for each metric, with the objectives first."""
    index = {row: number for number, row in enumerate(results.rows)}
    points_per_job = _ALL_POINTS // max(1, sum(row.record.attempts > 0 for row in results.rows))
    of_jobs, of_configs = _Metrics(points_per_job), _Metrics(points_per_job)

    def read(row: Row) -> dict[str, Curve]:
        curves = read_curves(row.record.metrics_file(row.sweep.dir)) if row.record.attempts else {}
        of_jobs.add(index.pop(row), curves)
        return curves

    # One config at a time, since the whole curves of a large sweep would not fit into memory together.
    for number, group in enumerate(groups):
        repeats = {row: read(row) for row in group.rows}
        # As in the table, a mean leaves out unfinished repeats. A config that has no others shows them anyway.
        done = [curves for row, curves in repeats.items() if row.record.status == JobStatus.DONE]
        of_configs.add(number, _mean_curves(done or list(repeats.values())))
    for row in list(index):
        read(row)
    return of_jobs.listed(results.objective_names), of_configs.listed(results.objective_names)


class _Metrics:
    """The thinned curves of one table, by metric."""

    def __init__(self, points_per_row: int) -> None:
        self._points_per_row = points_per_row
        self._by_name: dict[str, dict[str, Any]] = {}

    def add(self, row: int, curves: Mapping[str, Sequence[Point]]) -> None:
        for name, curve in curves.items():
            points = _thin(curve, min(_MOST_POINTS, max(_FEWEST_POINTS, self._points_per_row // len(curves))))
            metric = self._by_name.setdefault(name, {"name": name, "rows": {}, "isThinned": False})
            metric["isThinned"] |= len(points) < len(curve)
            if points:
                steps, *values = zip(*points, strict=True)
                metric["rows"][row] = [steps, *map(_rounded, values)]

    def listed(self, first: Sequence[str]) -> list[dict[str, Any]]:
        return sorted(self._by_name.values(), key=lambda metric: metric["name"] not in first)


def _mean_curves(repeats: Sequence[Mapping[str, Curve]]) -> dict[str, list[Point]]:
    """Only at the steps that all repeats have logged, or a curve would jump where one repeat ends."""
    means: dict[str, list[Point]] = {name: [] for curves in repeats for name in curves}
    for name, points in means.items():
        first, *_ = by_step = [dict(curves[name]) for curves in repeats if name in curves]
        for step in (step for step in first if all(step in curve for curve in by_step)):
            values = [curve[step] for curve in by_step]
            points.append((step, sum(values) / len(values), deviation(values)))
    return means


def _thin(curve: Sequence[Point], most: int) -> Sequence[Point]:
    """Keeps the ends, and each stretch's lowest and highest point, so that no spike is lost."""
    if len(curve) <= most:
        return curve
    values = [point[1] for point in curve]
    kept, length = {0, len(curve) - 1}, math.ceil(len(curve) / (most // 2 - 1))
    for start in range(0, len(curve), length):
        stretch = range(start, min(start + length, len(curve)))
        kept.update((min(stretch, key=values.__getitem__), max(stretch, key=values.__getitem__)))
    return [curve[at] for at in sorted(kept)]


def _rounded(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]
