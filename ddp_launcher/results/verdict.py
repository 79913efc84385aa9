"""Whether a config's lead is more than noise, and the sentence that says so. docs/results.md explains the method."""

import functools
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_launcher.results.objective import mean_of

Bounds = tuple[float, float]

_RISK = 0.05
_UNBOUNDED = (-math.inf, math.inf)
# A metric such as accuracy has few possible values, so on two seeds a difference is often the same by chance.
_FEWEST_TO_TRUST_NO_SPREAD = 3
_MOST_NAMED = 5
_RISK_OF_DIVERGED = 0.001
_STAKE = 0.1  # see `_has_diverged`. So small that only runs of many times the leader's loss count.


@dataclass(frozen=True, eq=False)
class Sample:
    """One config's results."""

    name: str
    by_seed: Mapping[Hashable, float]

    @property
    def mean(self) -> float:
        return mean_of([(value,) for value in self.by_seed.values()])[0]


@dataclass(frozen=True)
class Comparison:
    ranked: list[Sample]  # from the leader down
    lead: float  # over the runner-up
    bounds_over: Callable[[Sample], Bounds]  # the 95% interval of the lead over a rival. An end may be infinite.
    tied: list[Sample]  # those that are not shown to be behind the leader. If there are none, the lead is real.

    @property
    def bounds(self) -> Bounds:
        """Of the lead over the runner-up."""
        return self.bounds_over(self.ranked[1])


@dataclass(frozen=True)
class _Test:
    """Of the leader against one rival."""

    pvalue: float  # two-sided
    bounds: Callable[[float], Bounds]  # the lead's interval, from the risk that it misses


def interval(values: Sequence[float], among: int = 1) -> Bounds | None:
    """The 95% interval of the mean, widened for a config that was picked as the best of `among`.

    Identical results have none, since they have not measured the noise.
    """
    if len(set(values)) < 2 or not all(map(math.isfinite, values)):
        return None
    half = _margin(values, _RISK / among / 2)
    return statistics.mean(values) - half, statistics.mean(values) + half


def deviation(values: Sequence[float]) -> float:
    """The standard deviation, and 0 for one value. `statistics.stdev` raises on a diverged loss."""
    lowest = min(values)
    offsets = sorted(value - lowest for value in values)  # so that equal values give exactly 0
    mean = sum(offset / len(values) for offset in offsets)
    return math.hypot(*(offset - mean for offset in offsets)) / math.sqrt(max(1, len(values) - 1))


def compare(samples: Sequence[Sample], direction: str) -> Comparison:
    """Of two or more configs. Among equal means, the first leads."""
    sign = 1 if direction == "maximize" else -1
    leader, *rivals = ranked = sorted(samples, key=lambda sample: -sign * sample.mean)
    tests = _test_leads(leader, rivals, sign)
    # That the leader is the best needs no correction for having picked it, if it passes every two-sided test
    # (Goldwasser, Fithian and Hooker, arXiv 2501.14142).
    risk = _RISK
    if not all(test.pvalue < risk for test in tests.values()):
        # Gupta's subset: the truly best config is lost only if a rival beats it, so the rivals share a one-sided risk.
        risk = min(_RISK, 2 * _RISK / len(rivals))
    tied = [rival for rival in rivals if not tests[rival].pvalue < risk]
    return Comparison(ranked, abs(leader.mean - rivals[0].mean), lambda rival: tests[rival].bounds(risk), tied)


def why_unmeasured(samples: Sequence[Sample]) -> str:
    """Empty if some of the samples show how large the noise is."""
    if all(len(sample.by_seed) == 1 for sample in samples):
        return "with one run a config, noise was not measured"
    if all(len(set(sample.by_seed.values())) == 1 for sample in samples):
        return "each config's repeats gave identical results, so noise was not measured"
    return ""


def verdict(samples: Sequence[Sample], result: str, direction: str, among: str, *, is_final: bool = False) -> str:
    """`among` names the samples, as in "the 3 finalists". Only a final round's mean is free of the search's luck."""
    if not samples:
        return f"No config has its {result} from all its repeats, so none leads."
    found = compare(samples, direction) if len(samples) > 1 else None
    leader = found.ranked[0] if found else samples[0]
    score = f"{leader.mean:.6g}"
    if is_final or not found:
        score += describe_bounds(interval(list(leader.by_seed.values()), among=len(samples)))
    if not found:
        noise = "; with one run, noise was not measured" * (len(leader.by_seed) == 1)
        return f"Only {leader.name} has a mean {result}, {score}, so there is nothing to compare{noise}."
    end = "highest" if direction == "maximize" else "lowest"
    opening = f"Among {among}, {leader.name} has the {end} mean {result}, {score}"
    lead = f"leads {found.ranked[1].name} by {found.lead:.3g}"
    if not found.lead > 0:
        lead = f"is level with {found.ranked[1].name}"
    if why := why_unmeasured(samples):
        return f"{opening}, and {lead}, but {why}."
    lead += describe_bounds(found.bounds)
    lead += " (the noise in this lead was not measured)" * (found.bounds == _UNBOUNDED)
    if not found.tied:
        return f"{opening}, and {lead}: the lead is real."
    names = [sample.name for sample in found.tied[:_MOST_NAMED]]
    more = f" and {len(found.tied) - len(names)} more" * (len(found.tied) > len(names))
    return f"{opening}, and {lead}: on these runs, it is tied with {'; '.join(names)}{more}."


def describe_bounds(bounds: Bounds | None) -> str:
    if bounds is None or not all(map(math.isfinite, bounds)):
        return ""
    low, high = bounds
    # Enough digits to tell the two ends apart, also where the interval is narrow and far from zero.
    digits = 2 + max(1, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)))) if high > low else 6
    return f" (95% interval {low:.{min(digits, 9)}g} to {high:.{min(digits, 9)}g})"


def _test_leads(leader: Sample, rivals: Sequence[Sample], sign: int) -> dict[Sample, _Test]:
    """For each rival, a paired t-test if its seeds are the leader's, and else Welch's test."""
    tests = dict.fromkeys(rivals, _Test(1, lambda risk: _UNBOUNDED))
    alike = defaultdict(list)  # SciPy takes a millisecond for a call, so each call tests many rivals
    for rival in rivals if math.isfinite(leader.mean) else ():
        if math.isinf(rival.mean):
            tests[rival] = _certain(math.inf)
        elif min(len(leader.by_seed), len(rival.by_seed)) > 1:
            alike[_can_pair(leader, rival), len(rival.by_seed)].append(rival)
    for (is_paired, count), batch in alike.items():
        from scipy import stats

        ours = [[sign * value for value in leader.by_seed.values()]] * len(batch)
        theirs = [[sign * each.by_seed[seed] for seed in (leader if is_paired else each).by_seed] for each in batch]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about samples without spread, which are handled below
            test = stats.ttest_rel if is_paired else functools.partial(stats.ttest_ind, equal_var=False)
            found = test(ours, theirs, axis=1)
        for index, rival in enumerate(batch):
            if math.isfinite(found.statistic[index]):
                tests[rival] = _Test(float(found.pvalue[index]), functools.partial(_bounds_in, found, index))
            elif min(count, len(leader.by_seed)) >= _FEWEST_TO_TRUST_NO_SPREAD:
                tests[rival] = _certain(abs(leader.mean - rival.mean))
    losses = {sample: [-sign * value for value in sample.by_seed.values()] for sample in (leader, *rivals)}
    if len(leader.by_seed) > 1 and math.isfinite(leader.mean) and min(map(min, losses.values())) >= 0:
        ceiling = abs(leader.mean) + _margin(losses[leader], _RISK_OF_DIVERGED)
        for rival in rivals:
            if ceiling and not tests[rival].pvalue < _RISK / len(rivals) and _has_diverged(losses[rival], ceiling):
                tests[rival] = _Test(0, lambda risk: (0, math.inf))
    return tests


def _has_diverged(losses: Sequence[float], ceiling: float) -> bool:
    """Whether the true mean of these losses is above `ceiling`, where their huge spread blinds a t-test.

    If it is not, each factor has a mean of at most 1, and so has the product. By Markov's inequality, the product
    then seldom is large. That holds for any kind of noise, but only for a loss that cannot be negative.
    """
    return math.prod(1 - _STAKE + _STAKE * loss / ceiling for loss in losses) > 1 / _RISK_OF_DIVERGED


def _margin(values: Sequence[float], risk: float) -> float:
    """How far the true mean may be above that of the values."""
    from scipy import stats

    return float(stats.t.isf(risk, len(values) - 1)) * deviation(values) / math.sqrt(len(values))


def _certain(lead: float) -> _Test:
    return _Test(0 if lead else 1, lambda risk: (lead, lead))


def _bounds_in(found: Any, index: int, risk: float) -> Bounds:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # about other rivals in the same batch
        lows, highs = found.confidence_interval(1 - risk)
    return float(lows[index]), float(highs[index])


def _can_pair(leader: Sample, rival: Sample) -> bool:
    if leader.by_seed.keys() != rival.by_seed.keys():
        return False
    differences = [value - rival.by_seed[seed] for seed, value in leader.by_seed.items()]
    has_spread = not math.isclose(min(differences), max(differences), rel_tol=1e-4)  # beyond float32's rounding
    return has_spread or len(differences) >= _FEWEST_TO_TRUST_NO_SPREAD
