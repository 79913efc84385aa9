"""What tuning has gained over the user's own config, which `sampler=prior` runs as a trial and as a finalist."""

import math
from dataclasses import dataclass

from ddp_launcher.results.objective import Candidate, Winner
from ddp_launcher.results.verdict import Bounds, Sample, compare


@dataclass(frozen=True)
class Gain:
    own: Candidate
    amount: float  # above 0 if the winner is better, whatever the direction
    bounds: Bounds | None  # only a final round gives them, since the trials' own scores flatter the winner


def find_gain(winner: Winner) -> Gain | None:
    own = next((each for each in winner.ranked if (trial := each.records[0].trial) and trial.is_own_config), None)
    if own is None or own.is_pruned or not winner.best or len(own.values) > 1:
        return None
    if own.loss == winner.best[0].loss:
        return Gain(own, 0, None)
    bounds, sign = None, 1 if winner.best[0].values < own.values else -1
    if winner.is_final:  # all finalists have run the same seeds, in the same order. The verdict has the same interval.
        samples = {
            each: Sample("", dict(enumerate(sign * score for (score,) in each.scores))) for each in winner.ranked
        }
        low, high = compare(list(samples.values()), "minimize").bounds_over(samples[own])
        bounds = (low, high) if -math.inf < low < high < math.inf else None
    return Gain(own, own.loss[0] - winner.best[0].loss[0], bounds)
