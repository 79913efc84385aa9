"""Successive halving whose rungs are shares of a training, so that steps may be epochs or optimizer steps alike.

Optuna's own has its rungs at given steps, or guesses them. If several fall before a trial's first value, it judges that
value at each of them, and keeps only one trial in 9 or 27.
"""

import math
import statistics
from itertools import islice

from optuna import Study
from optuna.pruners import BasePruner
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

_RUNGS = (27, 9, 3)  # a training's length is divided by these
_REDUCTION = 3  # one trial in so many passes a rung
_MEASURED = 3  # trials whose median length counts: one may have stopped early, and with more the rungs would drift


class HalvingPruner(BasePruner):
    """It prunes nothing until a complete trial has shown how long a training is. It keeps no state of its own."""

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        trials = study.get_trials(deepcopy=False)
        complete = (each for each in trials if each.state == TrialState.COMPLETE)
        lengths = list(islice(filter(None, (each.last_step for each in complete)), _MEASURED))
        if not lengths or (step := trial.last_step) is None:
            return False
        before = max((each for each in trial.intermediate_values if each < step), default=0)
        rungs = (statistics.median_low(lengths) / share for share in _RUNGS)
        if (rung := max((each for each in rungs if before < each <= step), default=None)) is None:
            return False
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        losses = [sign * value for each in trials if (value := _value_at(each, rung)) is not None]
        own = sign * trial.intermediate_values[step]
        return math.isnan(own) or sum(loss < own for loss in losses) >= max(1, len(losses) // _REDUCTION)


def _value_at(trial: FrozenTrial, rung: float) -> float | None:
    """The first that it logged from the rung on. None if it has not come so far."""
    step = min((each for each in trial.intermediate_values if each >= rung), default=None)
    return None if step is None else trial.intermediate_values[step]
