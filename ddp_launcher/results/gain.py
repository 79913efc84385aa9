"""What tuning has gained over the user's own config, which `sampler=prior` runs as a trial and as a finalist."""

from dataclasses import dataclass

from ddp_launcher.results.objective import Candidate, Winner
from ddp_launcher.results.verdict import Bounds, interval


@dataclass(frozen=True)
class Gain:
    own: Candidate
    amount: float  # above 0 if the winner is better, whatever the direction
    bounds: Bounds | None  # only a final round gives them, since the trials' own scores flatter the winner


def find_gain(winner: Winner) -> Gain | None:
    own = next((each for each in winner.ranked if (trial := each.records[0].trial) and trial.is_own_config), None)
    if own is None or own.is_pruned or not winner.best or len(own.values) > 1:
        return None
    (best,) = winner.best
    sign = 1 if best.values[0] > own.values[0] else -1
    # All finalists have run the same seeds, in the same order. Any of the others could have been the winner.
    gains = [sign * (ours - theirs) for (ours,), (theirs,) in zip(best.scores, own.scores, strict=True)]
    bounds = interval(gains, among=len(winner.ranked) - 1) if winner.is_final and best is not own else None
    return Gain(own, own.loss[0] - best.loss[0] if best.loss != own.loss else 0, bounds)
