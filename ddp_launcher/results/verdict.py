"""Whether a config's lead is more than noise, and the sentence that says so. docs/results.md explains the method."""

import functools
import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from ddp_launcher.results.objective import mean_of

Bounds = tuple[float, float]

_RISK = 0.05
_UNBOUNDED = (-math.inf, math.inf)
# A metric such as accuracy has few possible values, so on two seeds a difference is often the same by chance.
_FEWEST_TO_TRUST_NO_SPREAD = 3
_MOST_NAMED = 5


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
    bounds: Bounds  # the lead's 95% interval
    tied: list[Sample]  # those that are not shown to be behind the leader. If there are none, the lead is real.


def interval(values: Sequence[float], among: int = 1) -> Bounds | None:
    """The 95% interval of the mean, widened for a config that was picked as the best of `among`."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    from scipy import stats

    half = float(stats.t.isf(_RISK / among / 2, len(values) - 1)) * statistics.stdev(values) / math.sqrt(len(values))
    return statistics.mean(values) - half, statistics.mean(values) + half


def compare(samples: Sequence[Sample], direction: str) -> Comparison:
    """Of two or more configs. Among equal means, the first leads."""
    sign = 1 if direction == "maximize" else -1
    leader, *rivals = ranked = sorted(samples, key=lambda sample: -sign * sample.mean)
    # A false lead needs a win over the true best, so it is enough to share the risk among the leader's comparisons.
    # Short of a lead, the sentence calls some rivals behind and not others. Any pair could have been picked for that.
    for comparisons in (len(rivals), math.comb(len(ranked), 2)):
        bounds = _lead_bounds(leader, rivals, sign, 1 - _RISK / comparisons)
        if not (tied := [rival for rival in rivals if not bounds[rival][0] > 0]):
            break
    return Comparison(ranked, abs(leader.mean - rivals[0].mean), bounds[rivals[0]], tied)


def verdict(samples: Sequence[Sample], result: str, direction: str, among: str, *, is_final: bool = False) -> str:
    """`among` names the samples, as in "the 3 finalists". Only a final round's mean is free of the search's luck."""
    if not samples:
        return f"No config has its {result} from all its repeats, so none leads."
    found = compare(samples, direction) if len(samples) > 1 else None
    leader = found.ranked[0] if found else samples[0]
    score = f"{leader.mean:.6g}"
    if is_final or not found:
        score += _describe_bounds(interval(list(leader.by_seed.values()), among=len(samples)))
    if not found:
        noise = "; with one run, noise was not measured" * (len(leader.by_seed) == 1)
        return f"Only {leader.name} has a mean {result}, {score}, so there is nothing to compare{noise}."
    end = "highest" if direction == "maximize" else "lowest"
    opening = f"Among {among}, {leader.name} has the {end} mean {result}, {score}"
    lead = f"leads {found.ranked[1].name} by {found.lead:.3g}"
    if not found.lead > 0:
        lead = f"is level with {found.ranked[1].name}"
    if all(len(sample.by_seed) == 1 for sample in samples):
        return f"{opening}, and {lead}, but with one run a config, noise was not measured."
    if all(len(set(sample.by_seed.values())) == 1 for sample in samples):
        return f"{opening}, and {lead}, but each config's repeats gave one same result, so noise was not measured."
    lead += _describe_bounds(found.bounds) or " (these runs give no interval)"
    if not found.tied:
        return f"{opening}, and {lead}: the lead is real."
    names = [sample.name for sample in found.tied[:_MOST_NAMED]]
    more = f" and {len(found.tied) - len(names)} more" * (len(found.tied) > len(names))
    return f"{opening}, and {lead}: within noise, it is tied with {'; '.join(names)}{more}."


def _describe_bounds(bounds: Bounds | None) -> str:
    if bounds is None or not all(map(math.isfinite, bounds)):
        return ""
    low, high = bounds
    # Enough digits to tell the two ends apart, also where the interval is narrow and far from zero.
    digits = 2 + max(1, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low)))) if high > low else 6
    return f" (95% interval {low:.{min(digits, 9)}g} to {high:.{min(digits, 9)}g})"


def _lead_bounds(leader: Sample, rivals: Sequence[Sample], sign: int, confidence: float) -> dict[Sample, Bounds]:
    """For each rival, the interval of the leader's advantage: by a paired t-test if the seeds match, else Welch's."""
    bounds = dict.fromkeys(rivals, _UNBOUNDED)
    alike = defaultdict(list)  # SciPy takes a millisecond for a call, so each call tests many rivals
    for rival in rivals:
        if math.isinf(rival.mean) and math.isfinite(leader.mean):
            bounds[rival] = math.inf, math.inf
        elif min(len(leader.by_seed), len(rival.by_seed)) > 1:
            alike[_can_pair(leader, rival), len(rival.by_seed)].append(rival)
    for (is_paired, count), batch in alike.items():
        from scipy import stats

        ours = [[sign * value for value in leader.by_seed.values()]] * len(batch)
        theirs = [[sign * each.by_seed[seed] for seed in (leader if is_paired else each).by_seed] for each in batch]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # about samples without spread, which are handled below
            test = stats.ttest_rel if is_paired else functools.partial(stats.ttest_ind, equal_var=False)
            lows, highs = test(ours, theirs, axis=1).confidence_interval(confidence)
        for rival, low, high in zip(batch, map(float, lows), map(float, highs), strict=True):
            if low < high:
                bounds[rival] = low, high
            elif min(count, len(leader.by_seed)) >= _FEWEST_TO_TRUST_NO_SPREAD and math.isfinite(leader.mean):
                bounds[rival] = (abs(leader.mean - rival.mean),) * 2
    return bounds


def _can_pair(leader: Sample, rival: Sample) -> bool:
    if leader.by_seed.keys() != rival.by_seed.keys():
        return False
    differences = [value - rival.by_seed[seed] for seed, value in leader.by_seed.items()]
    has_spread = not math.isclose(min(differences), max(differences), rel_tol=1e-4)  # beyond float32's rounding
    return has_spread or len(differences) >= _FEWEST_TO_TRUST_NO_SPREAD
