"""The pruner whose rungs are shares of a training, in a plain Optuna study."""

import math

import optuna
import pytest
from optuna.trial import TrialState

from ddp_launcher.search.halving import HalvingPruner

EPOCHS = range(1, 55)


def make(direction="minimize"):
    return optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=HalvingPruner(), direction=direction)


def pruned_at(study, steps, curve):
    """Runs a trial. `curve` is a constant or a function of the step."""
    trial = study.ask()
    for step in steps:
        trial.report(curve(step) if callable(curve) else curve, step)
        if trial.should_prune():
            study.tell(trial, state=TrialState.PRUNED)
            return step
    study.tell(trial, 0)
    return None


@pytest.mark.parametrize("direction, sign", [("minimize", 1), ("maximize", -1)])
@pytest.mark.parametrize(
    "steps, rungs",
    [
        (EPOCHS, [2, 6, 18]),
        (range(500, 27001, 500), [1000, 3000, 9000]),
        (range(1, 11), [1, 2, 4]),
        (range(500, 1501, 500), [500]),
        (range(3), [1]),  # a value at step 0 may be from before any training
    ],
)
def test_a_trial_that_falls_behind_stops_at_the_next_rung(steps, rungs, direction, sign):
    study = make(direction)
    assert pruned_at(study, steps, 0) is None
    for start, rung in zip([0, *(each + 1 for each in rungs)], [*rungs, None], strict=True):
        assert pruned_at(study, steps, lambda step, start=start: sign * (step >= start)) == rung


@pytest.mark.parametrize("value, step", [(2.5, None), (3.5, 500)])
def test_a_third_passes_also_where_all_rungs_fall_on_one_point(value, step):
    study, steps = make(), [500, 1000, 1500]
    for each in range(1, 9):
        pruned_at(study, steps, each)
    assert pruned_at(study, steps, value) == step


def test_nothing_is_pruned_until_a_trial_is_complete():
    study = make()
    ahead, behind = study.ask(), study.ask()
    for step in EPOCHS:
        ahead.report(0, step)
        behind.report(1, step)
        assert not behind.should_prune()


def test_one_trial_that_ends_early_does_not_move_the_rungs():
    study = make()
    for steps in (EPOCHS, [1], EPOCHS):
        pruned_at(study, steps, 0)
    assert pruned_at(study, EPOCHS, 1) == 2


def test_nan_is_behind_every_number():
    study = make()
    pruned_at(study, EPOCHS, 1)
    assert pruned_at(study, EPOCHS, math.nan) == 2
    assert pruned_at(study, EPOCHS, 0.5) is None
