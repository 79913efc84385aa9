"""`sampler=prior`, in a plain Optuna study."""

import math
import statistics

import optuna
import pytest
from optuna.trial import TrialState

from ddp_launcher.search.prior import PriorSampler

CONFIG = {"lr": 3e-4, "drop": 0.3, "layers": 6, "width": 100, "batch": 32, "model": "mlp", "decay": None, "x": 1}


class Lookup:
    """All that the sampler may ask of a config."""

    def __init__(self, values):
        self._values = values

    def __getitem__(self, name):
        return self._values[name]


def make(config, seed=0, directions=("minimize",)):
    return optuna.create_study(sampler=PriorSampler(Lookup(config), seed), directions=list(directions))


def every_kind(trial):
    trial.suggest_float("lr", 1e-5, 1e-1, log=True)
    trial.suggest_float("drop", 0.0, 0.5, step=0.1)
    trial.suggest_int("layers", 2, 10, step=2)
    trial.suggest_int("width", 1, 1024, log=True)
    trial.suggest_categorical("batch", [128, 16, 64, 32])
    trial.suggest_categorical("model", ["cnn", "mlp", "linear"])
    trial.suggest_categorical("decay", [0.1, None])
    return trial.suggest_float("x", -1, 1)


def x_of(trial):
    return trial.suggest_float("x", 0, 1)


def drawn(study, name):
    return [trial.params[name] for trial in study.trials if name in trial.params]


def priors(study):
    return [trial.number for trial in study.trials if study.sampler.is_prior(study, trial)]


def test_the_config_runs_first_and_once_also_across_a_resume():
    study = make(CONFIG)
    for _ in range(4):  # four workers draw before any result
        every_kind(study.ask())
    study.sampler = PriorSampler(Lookup(CONFIG), 4)
    study.optimize(every_kind, n_trials=10)
    assert study.trials[0].params == CONFIG and priors(study) == [0]
    assert len({repr(trial.params) for trial in study.trials}) == 14


def test_the_config_runs_in_a_study_that_another_sampler_began():
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.optimize(every_kind, n_trials=2)
    study.sampler = PriorSampler(Lookup(CONFIG), 2)
    study.optimize(every_kind, n_trials=2)
    assert study.trials[2].params == CONFIG != study.trials[3].params


def test_draws_stay_in_the_space_reach_all_of_it_and_repeat_with_the_seed():
    study, again = make(CONFIG), make(CONFIG)
    study.optimize(every_kind, n_trials=100)
    again.optimize(every_kind, n_trials=10)
    assert drawn(again, "lr") == drawn(study, "lr")[:10]
    assert set(drawn(study, "drop")) == {0.0, 0.1, 0.2, 0.3, 0.4, 0.5}
    assert set(drawn(study, "layers")) == {2, 4, 6, 8, 10}
    assert set(drawn(study, "batch")) == {16, 32, 64, 128}
    assert set(drawn(study, "model")) == {"cnn", "mlp", "linear"}
    assert 1e-5 <= min(drawn(study, "lr")) < 1e-4 and 1e-2 < max(drawn(study, "lr")) <= 1e-1
    assert all(type(width) is int and 1 <= width <= 1024 for width in drawn(study, "width"))


@pytest.mark.parametrize(
    "name, value",
    [
        ("lr", 0),
        ("lr", "auto"),
        ("lr", None),
        ("lr", math.nan),
        ("drop", 0.25),
        ("layers", 5),
        ("width", 2.5),
        ("width", True),
        ("batch", 48),
        ("model", ["mlp"]),
        ("x", KeyError),
    ],
)
def test_a_value_that_the_space_lacks_is_no_prior(name, value):
    config = {key: each for key, each in {**CONFIG, name: value}.items() if each is not KeyError}
    firsts = []
    for seed in range(8):
        (study := make(config, seed)).optimize(every_kind, n_trials=2)
        assert {**study.trials[0].params, name: CONFIG[name]} == CONFIG and priors(study) == [0]
        firsts.append(study.trials[0].params[name])
    assert len(set(firsts)) > 2


@pytest.mark.parametrize("direction, sign", [("minimize", 1), ("maximize", -1)])
def test_draws_leave_a_bad_config_for_the_best_trial(direction, sign):
    study = make({"x": 0.05}, directions=[direction])
    study.optimize(lambda trial: sign * abs(x_of(trial) - 0.9), n_trials=100)
    assert statistics.median(drawn(study, "x")) > 0.6 and abs(study.best_value) < 0.01


@pytest.mark.parametrize("direction, end", [("minimize", 1e-5), ("maximize", 1e-1)])
def test_the_end_of_a_range_is_found_exactly_and_drawn_once(direction, end):
    study = make({"lr": 1e-3}, directions=[direction])
    study.optimize(lambda trial: trial.suggest_float("lr", 1e-5, 1e-1, log=True), n_trials=40)
    assert drawn(study, "lr").count(end) == 1


def test_pruned_trials_are_never_the_best():
    study = make({"x": 0.05})
    for _ in range(100):
        x = x_of(trial := study.ask())
        trial.report(-x, 1)
        study.tell(trial, state=TrialState.PRUNED)
    assert statistics.median(drawn(study, "x")) < 0.4


def test_several_objectives_draw_near_the_whole_front():
    def objectives(trial):
        x = x_of(trial)
        return x + (y := trial.suggest_float("y", 0, 1)) * 5, x - y * 5

    study = make({}, directions=["minimize", "maximize"])
    study.optimize(objectives, n_trials=150)
    xs = [trial.params["x"] for trial in study.trials if trial.params["y"] < 0.1]  # the front is y = 0
    assert len(xs) > 50 and min(xs) < 0.2 and max(xs) > 0.8  # uniform draws would put 15 there


def test_a_conditional_space_with_changing_ranges():
    def objective(trial):
        if trial.suggest_categorical("optimizer", ["adam", "sgd"]) == "adam":
            return trial.suggest_float("lr", 1e-5, 1e-3, log=True)
        trial.suggest_float("momentum", 0, 1)
        return math.inf if (lr := trial.suggest_float("lr", 1e-2, 1, log=True)) > 0.1 else lr

    study = make({"optimizer": "adam", "lr": 1e-4, "momentum": 0.9})
    study.optimize(objective, n_trials=60)
    assert study.trials[0].params == {"optimizer": "adam", "lr": 1e-4} and drawn(study, "momentum")
    assert all((trial.params["lr"] <= 1e-3) == (trial.params["optimizer"] == "adam") for trial in study.trials)


def test_a_finite_space_is_drawn_with_few_repeats():
    study = make({"a": 1, "b": "x"})
    study.optimize(lambda trial: trial.suggest_int("a", 1, 4) + len(trial.suggest_categorical("b", ["x", "yy"])), 12)
    assert len({repr(trial.params) for trial in study.trials}) == 8


def too_large(seed, fail, direction="minimize", batch=32):
    """The draws of a search in which a quarter of the space fails, right beside the best configs."""
    study = make({"batch": batch, "lr": 1e-3}, seed, [direction])
    for _ in range(40):
        trial = study.ask()
        batch = trial.suggest_categorical("batch", [32, 64, 128, 256])
        loss = abs(math.log10(trial.suggest_float("lr", 1e-5, 1e-1, log=True)) + 2) + 8 / batch
        if batch == 256:
            fail(study, trial)
        else:
            study.tell(trial, loss if direction == "minimize" else -loss)
    return drawn(study, "batch")


def mark_failed(study, trial):
    study.tell(trial, math.inf)


def prune_at_nan(study, trial):
    trial.report(math.nan, 1)
    study.tell(trial, state=TrialState.PRUNED)


@pytest.mark.parametrize("seed, batch", [(0, 32), (1, 128), (2, 256)])
def test_draws_avoid_what_fails_however_it_is_told(seed, batch):
    marked = too_large(seed, mark_failed, batch=batch)
    assert marked.count(256) <= 4
    assert marked == too_large(seed, prune_at_nan, batch=batch)
    assert marked == too_large(seed, lambda study, trial: study.tell(trial, -math.inf), "maximize", batch)


def test_a_lost_trial_teaches_nothing():
    studies = make({"x": 0.5}), make({"x": 0.5})
    for study in studies:
        study.optimize(x_of, n_trials=3)
        for x in (0.1, 0.2, 0.3) if study is studies[0] else ():
            study.enqueue_trial({"x": x})
            x_of(trial := study.ask())
            study.tell(trial, state=TrialState.FAIL)
        study.optimize(x_of, n_trials=10)
    assert drawn(studies[0], "x")[6:] == drawn(studies[1], "x")[3:]
