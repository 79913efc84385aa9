"""A job's objective, and a sweep's winner. The search, the tables and the report all ask here, so they agree.

Both come from the records, the logged curves and the sweep's info alone.
"""

import contextlib
import copy
import itertools
import json
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.metrics import Curve, read_curves
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo
from ddp_launcher.store.table import Cell

CurvesOf = Callable[[JobRecord], Mapping[str, Curve]]  # called only where the record's last values are not enough
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Objective:
    values: tuple[float, ...] | None  # one for each direction
    problem: str = ""  # why there are no values, as in "its objective is NaN"
    is_ambiguous: bool = False  # only `hydra.sweeper.objective` can decide


@dataclass(frozen=True, eq=False)
class Candidate:
    """A config that may win: one job, or the repeats of a trial, or the runs of a finalist."""

    records: list[JobRecord]  # in job order
    scores: list[tuple[float, ...]]  # each record's objective
    values: tuple[float, ...]  # their mean
    loss: tuple[float, ...]  # the values, signed so that lower is better
    is_pruned: bool

    @property
    def jobs(self) -> list[int]:
        return [record.job for record in self.records]


@dataclass(frozen=True)
class Winner:
    best: list[Candidate]  # none, one, or the Pareto front of several objectives
    tied: list[Candidate]  # equal to the one best candidate, which has the lowest job number
    ranked: list[Candidate]  # all that compete, from the best down; pruned candidates come last, and never win
    among: str  # for a sentence about the best, as in "the 12 jobs that ran to their end"
    is_final: bool  # the candidates are those of a search's final round
    withheld: str = ""  # why there is no best although there are results, as in "job 3 is suspect"
    cell: tuple[str, ...] = ()  # see `TrialInfo.cell`


def saved_curves(sweep_dir: Path) -> CurvesOf:
    return lambda record: read_curves(record.metrics_file(sweep_dir))


def returned_value(record: JobRecord) -> Any:
    """As plain data. None unless the task has returned."""
    if record.status not in (JobStatus.DONE, JobStatus.SUSPECT):
        return None
    if record.plain_value is not None:
        # A value that is too deep to copy would also be too deep to show.
        with contextlib.suppress(ValueError, RecursionError):
            return copy.deepcopy(json.loads(record.plain_value))
    return record.value_text if record.value_file else record.value


def objective_of(record: JobRecord, info: SweepInfo, curves_of: CurvesOf) -> Objective:
    """For a job that is not done, it comes from what the job has logged so far."""
    returned, count = returned_value(record), len(info.directions)
    values: Sequence[float] | None
    try:
        if info.metrics:
            values = [_metric_value(record, info, index, returned, curves_of) for index in range(count)]
        elif (values := as_numbers(returned, count)) is None:
            wanted = "a number" if count == 1 else f"{count} numbers"
            raise _NoValue(f"it gave {record.value_text}. Return {wanted}, or set hydra.sweeper.metric")
    except _NoValue as reason:
        return Objective(None, str(reason), isinstance(reason, _Ambiguous))
    return Objective(None, "its objective is NaN") if any(map(math.isnan, values)) else Objective(tuple(values))


def find_winner(cell: Cell, info: SweepInfo, curves_of: CurvesOf) -> Winner:
    """Once a search's final round has a result, only that round counts."""
    ranked = best_first(cell.final_runs or cell.contenders, info, curves_of)
    has_repeats = any(len(each.records) > 1 for each in ranked)
    noun = "finalist" if cell.final_runs else "trial" if has_repeats else "job"
    winner = replace(_winner(ranked, info, noun), cell=cell.overrides)
    why = _why_withheld(cell)
    return replace(winner, best=[], tied=[], withheld=why) if why and info.directions else winner


def _why_withheld(cell: Cell) -> str:
    if suspects := cell.suspects:
        more = f" and {len(suspects) - 1} more are" if len(suspects) > 1 else " is"
        return f"job {suspects[0].job}{more} suspect"
    return "trials have changed since the final round, which `hydra-ddp resume` runs again" * cell.is_final_stale


def winner_among(groups: Iterable[list[JobRecord]], info: SweepInfo, curves_of: CurvesOf) -> Winner:
    """For a table of means, which chooses each config's repeats itself."""
    return _winner(_rank_groups(groups, info, curves_of), info, "config")


def _winner(ranked: list[Candidate], info: SweepInfo, noun: str) -> Winner:
    finished = [each for each in ranked if not each.is_pruned]
    best = finished[:1]
    if len(info.directions) > 1:
        best = sorted(pareto_front(finished, lambda each: each.loss), key=lambda each: each.jobs)
    tied = [each for each in finished[1:] if each.loss == best[0].loss] if len(info.directions) == 1 else []
    among = f"the {len(finished)} {noun}s that ran to their end"
    among = f"the one {noun} that ran to its end" if len(finished) == 1 else among
    return Winner(best, tied, ranked, among, is_final=noun == "finalist")


def best_first(records: Sequence[JobRecord], info: SweepInfo, curves_of: CurvesOf) -> list[Candidate]:
    """Pruned candidates come last. A config is left out if any of its runs has no objective."""
    groups = defaultdict(list)
    for record in sorted(records, key=lambda record: record.job):
        groups[record.first_job].append(record)
    whole = (group for group in groups.values() if not group[0].trial or len(group) >= group[0].trial.repeats)
    return _rank_groups(whole, info, curves_of)


def _rank_groups(groups: Iterable[list[JobRecord]], info: SweepInfo, curves_of: CurvesOf) -> list[Candidate]:
    found = [_candidate(group, info, curves_of) for group in groups] if info.directions else []
    return sorted(filter(None, found), key=lambda each: (each.is_pruned, each.loss))


def as_numbers(value: object, count: int) -> tuple[float, ...] | None:
    """A number or a list of numbers, if there are exactly `count`."""
    items = value if isinstance(value, list) else [value]
    numbers = tuple(number for item in items if (number := _as_number(item)) is not None)
    return numbers if len(numbers) == len(items) == count else None


def mean_of(scores: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """Sorted first, so that the same scores in another order give the same mean to the last bit."""
    return tuple(sum(sorted(column)) / len(column) for column in zip(*scores, strict=True))


class _NoValue(Exception):
    pass


class _Ambiguous(_NoValue):
    pass


def _metric_value(record: JobRecord, info: SweepInfo, index: int, returned: Any, curves_of: CurvesOf) -> float:
    name, rule = info.metrics[index], info.objective
    if isinstance(returned, dict) and name in returned and rule not in ("last", "best"):
        if (number := _as_number(returned[name])) is None:
            raise _NoValue(f"it returned {returned[name]!r} as {name}, which is no number")
        return number
    last = _last_logged(record, name, curves_of)

    def best() -> float:
        values = [value for _, value in curves_of(record).get(name, []) if not math.isnan(value)]
        choose = max if info.directions[index] == "maximize" else min
        return float(choose(values, default=math.nan if last is None else last))

    has_one_each = isinstance(returned, list) and len(returned) == len(info.metrics)
    number = _as_number(returned[index] if has_one_each else returned)
    if number is not None and rule in ("auto", "returned"):
        is_for_metric = has_one_each or len(info.metrics) == 1
        if is_for_metric and (rule == "returned" or math.isnan(number)):
            return number
        if is_for_metric and last is not None and (_is_rounded(number, last) or _is_rounded(number, best())):
            return number
        if rule == "auto":
            logged = f"logged {name} last as {last:g}, and at best as {best():g}" if last is not None else ""
            raise _Ambiguous(f"it returned {record.value_text}, but {logged or 'never logged ' + _lack(record, name)}")
    if rule == "returned" and record.status == JobStatus.DONE:
        raise _NoValue(f"it returned {record.value_text}, and hydra.sweeper.objective=returned needs its {name}")
    if last is None:
        verb = "never logged" if rule in ("last", "best") else "has neither returned nor logged"
        raise _NoValue(f"it {verb} {_lack(record, name)}")
    if rule == "auto" and name in record.collected and has_several_series(curves_of(record).get(name, [])):
        raise _Ambiguous(f"it logged {name} twice for a step, as two writers or Trainers do (give each its own name)")
    # The framework keeps its best model, so the last value may be that of a model which nobody will use.
    best_by = record.best_by.get(name) if rule == "auto" else None
    if best_by not in (None, name) and record.status == JobStatus.DONE and not math.isnan(best()) and best() != last:
        raise _Ambiguous(
            f"it keeps the model with the best {best_by}, but logged {name} last as {last:g}, and at best as {best():g}"
        )
    return best() if rule == "best" or best_by == name else last


def ranks_by_best(record: JobRecord, info: SweepInfo) -> bool:
    """Whether the job's one objective is the best value that it has logged."""
    keeps_best = info.objective == "auto" and any(record.best_by.get(name) == name for name in info.metrics[:1])
    return info.objective == "best" or keeps_best


def has_several_series(curve: Curve) -> bool:
    steps = [step for step, value in dict.fromkeys(curve) if not math.isnan(value)]  # the pruner gets a point again
    return any(later <= earlier for earlier, later in itertools.pairwise(steps))


def _last_logged(record: JobRecord, name: str, curves_of: CurvesOf) -> float | None:
    # A record gets its metrics at the job's end, which a killed job never reached.
    if record.attempts and record.status in (JobStatus.RUNNING, JobStatus.WAITING, JobStatus.INTERRUPTED):
        return float(curve[-1][1]) if (curve := curves_of(record).get(name)) else None
    return _as_number(record.metrics.get(name))


def _lack(record: JobRecord, name: str) -> str:
    returned = returned_value(record)
    names = {**record.metrics, **(returned if isinstance(returned, dict) else {})}
    return f"hydra.sweeper.metric={name} (it has: {', '.join(names) or 'none'})"


def _as_number(value: object) -> float | None:
    """Text counts if it reads as a number, as it does for Optuna."""
    try:
        return float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else None
    except (ValueError, OverflowError):
        return None


def _is_rounded(returned: float, logged: float) -> bool:
    """Whether `returned` is `logged`, perhaps after `round` and a pass through float32.

    A coarse rounding has to stay within 1%, or `return 0` would pass for any small loss, and 1 for any good accuracy.
    """
    if not math.isclose(returned, logged, rel_tol=0.01, abs_tol=0.005 if returned else 0.00005):
        return False
    return any(math.isclose(returned, round(logged, digits), rel_tol=1e-6) for digits in (*range(17), 400))


def _candidate(records: list[JobRecord], info: SweepInfo, curves_of: CurvesOf) -> Candidate | None:
    statuses = {record.status for record in records}
    if statuses - {JobStatus.DONE, JobStatus.PRUNED}:
        return None
    scores = [score for record in records if (score := objective_of(record, info, curves_of).values)]
    if len(scores) < len(records) or any(map(math.isnan, values := mean_of(scores))):
        return None
    loss = tuple(-value if way == "maximize" else value for value, way in zip(values, info.directions, strict=True))
    return Candidate(records, scores, values, loss, JobStatus.PRUNED in statuses)


def pareto_front(items: Iterable[_Item], loss_of: Callable[[_Item], Iterable[float]]) -> list[_Item]:
    """Those that no other beats in every objective, by their losses. With one objective, the best and its ties."""
    front: list[tuple[tuple[float, ...], _Item]] = []
    for loss, item in sorted(((tuple(loss_of(item)), item) for item in items), key=lambda pair: pair[0]):
        # Only an item that is ranked earlier can beat this one. With two objectives, the front's last decides.
        rivals = front[-1:] if len(loss) == 2 else front
        if not any(other != loss and all(map(operator.le, other, loss)) for other, _ in rivals):
            front.append((loss, item))
    return [item for _, item in front]
