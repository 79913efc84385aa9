"""Optuna's samplers, pruners and custom spaces behave in a search as they do by themselves."""

import importlib.util
import math
import warnings

import hydra.utils
import numpy as np
import optuna
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from ddp_launcher.errors import LauncherError
from ddp_launcher.search.overrides import as_text
from ddp_launcher.search.settings import build_sampler
from ddp_launcher.store.records import read_sweep
from fake_search import (
    IS_STORAGE_BROKEN,
    PRUNER,
    RESUME,
    X,
    needs_storage,
    read_settings,
    results,
    returns_x,
    search,
    states,
    statuses,
)

HAS_CMAES = importlib.util.find_spec("cmaes") is not None
XY = [X, "+y=interval(0,1)"]


def sampler(name, **options):
    if not hasattr(optuna.samplers, name):
        pytest.skip(f"this Optuna has no {name}")
    return {"_target_": f"optuna.samplers.{name}", **options}


def drawn(sweep_dir):
    return [record.trial.params["+x"] for record in read_sweep(sweep_dir)]


def generations(study):
    ran = (trial for trial in study.trials if "job" in trial.user_attrs)  # a child may be a copy of its parent
    return [value for trial in ran for name, value in trial.system_attrs.items() if "generation" in name]


@pytest.mark.parametrize("name, options", [("NSGAIISampler", {"population_size": 4}), ("CmaEsSampler", {})])
def test_an_evolving_sampler_goes_on_in_its_generation_after_a_resume(tmp_path, name, options):
    if name == "CmaEsSampler" and not HAS_CMAES:
        pytest.skip("cmaes is not installed")
    options = {"sampler": sampler(name, **options), "seed": 0}
    unbroken = search(tmp_path / "unbroken", returns_x, XY, n_trials=20, **options)
    search(tmp_path, returns_x, XY, n_trials=14, **options)
    resumed = search(tmp_path, returns_x, XY, RESUME, n_trials=20, **options)
    assert generations(resumed) == generations(unbroken) and generations(resumed)[-1] >= 2


def test_a_qmc_sampler_goes_on_in_its_sequence_after_a_resume(tmp_path):
    options = {"sampler": sampler("QMCSampler", scramble=True), "seed": 0}
    search(tmp_path / "unbroken", returns_x, n_trials=8, **options)
    for n_trials in (4, 8):
        search(tmp_path, returns_x, launcher=RESUME, n_trials=n_trials, **options)
    assert drawn(tmp_path) == drawn(tmp_path / "unbroken")


def learns(num, x):
    yield from ((step, {"loss": x + 1 / (step + 1)}) for step in range(9))


def test_a_seeded_search_with_hyperband_repeats_and_keeps_its_rungs_across_a_resume(tmp_path):
    options = {"metric": "loss", "pruner": "hyperband", "seed": 0}
    first, second = (search(tmp_path / name, learns, n_trials=15, **options) for name in "ab")
    curves = [[trial.intermediate_values for trial in study.trials] for study in (first, second)]
    assert curves[0] == curves[1] and "PRUNED" in states(first)
    resumed = search(tmp_path / "a", learns, launcher=RESUME, n_trials=16, **options)
    for before, after in zip(first.trials, resumed.trials, strict=False):
        for name in ("state", "params", "distributions", "intermediate_values", "system_attrs", "values"):
            assert getattr(after, name) == getattr(before, name)


@needs_storage
def test_a_stored_study_draws_new_trials_and_the_winner_is_this_searchs_own(tmp_path):
    options = {"n_trials": 3, "seed": 1, "storage": f"sqlite:///{tmp_path}/s.db", "study_name": "s"}
    search(tmp_path / "a", returns_x, **options)
    study = search(tmp_path / "b", lambda num, x: returns_x(num, x + 1), **options)
    assert len({trial.params["+x"] for trial in study.trials}) == 6 and results(tmp_path / "b").best_value > 1
    with pytest.raises(LauncherError, match="has the metric null"):
        search(tmp_path / "c", returns_x, metric="accuracy", **options)


@needs_storage
def test_seeded_searches_without_a_study_name_share_no_study(tmp_path):
    options = {"seed": 1, "storage": f"sqlite:///{tmp_path}/s.db", "launcher": RESUME}
    studies = [search(tmp_path / name, returns_x, n_trials=count, **options) for count in (1, 2) for name in "ab"]
    assert [study.study_name == "search-seed-1" for study in studies] == [True, False] * 2
    assert [len(study.trials) for study in studies] == [2] * 4 and studies[1].study_name == studies[3].study_name


@pytest.mark.parametrize("n_jobs", [1, 3])
@pytest.mark.parametrize("name", ["GridSampler", "BruteForceSampler"])
def test_an_exhaustive_sampler_runs_each_point_once(tmp_path, name, n_jobs):
    options = {"search_space": {"+x": [1, 2, 3, 4]}} if name == "GridSampler" else {}
    for n_trials in (2, 9, 9):
        launcher = {"n_jobs": n_jobs, **RESUME}
        search(tmp_path, returns_x, "+x=1,2,3,4", launcher, n_trials=n_trials, sampler=sampler(name, **options))
    assert sorted(drawn(tmp_path)) == [1, 2, 3, 4] and results(tmp_path).best_value == 1


@pytest.mark.parametrize(
    "applies, values, text",
    [
        (not HAS_CMAES, {"sampler": "cmaes"}, "pip install cmaes"),
        (IS_STORAGE_BROKEN, {"storage": "sqlite:///study.db"}, "does not work with SQLAlchemy 2"),
    ],
)
def test_a_missing_or_unfit_package_is_named_at_the_start(tmp_path, monkeypatch, applies, values, text):
    monkeypatch.chdir(tmp_path)
    if not applies:
        pytest.skip("the packages here work")
    with pytest.raises(LauncherError, match=text):
        search(tmp_path, returns_x, **values)
    assert not read_sweep(tmp_path)


def test_params_are_resolved_before_they_are_parsed(tmp_path):
    search(tmp_path, returns_x, [], n_trials=8, seed=0, params={"+x": "${choices}"})
    assert set(drawn(tmp_path)) == {1, 2}


TEXTS = ["relu", "1", "1e-3", "true", "Null", "", " a, b ", "it's", "a\\", "[1]", "${x}", "a=b", "naïve", "None"]


@pytest.mark.parametrize("value", [*TEXTS, None, True, 3, 1.0, 1e-5, -math.inf, [1, "2", [None]], {"a": {"b": "1"}}])
def test_a_drawn_value_reaches_the_config_with_its_type(value):
    parsed = OverridesParser.create().parse_override(f"key={as_text(value)}")
    config = OmegaConf.to_container(OmegaConf.create({"key": parsed.value()}), resolve=True)
    assert not parsed.is_sweep_override() and repr(config["key"]) == repr(value)


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_custom_space_may_skip_draws_and_draw_tuples_and_numpy_numbers(tmp_path):
    def on_draw(trial, sweep):
        trial.suggest_categorical("+layers", [(1, 2), (3,)])
        trial.suggest_categorical("+width", list(np.arange(2.0)))
        if trial.params["+x"] < 0.5:
            raise optuna.TrialPruned

    options = {"on_draw": on_draw, "launcher": RESUME, "sampler": "tpe", "seed": 0}
    before = search(tmp_path, returns_x, n_trials=10, **options)
    after = search(tmp_path, returns_x, n_trials=12, **options)
    assert statuses(tmp_path) == ["done"] * 12 and min(drawn(tmp_path)) >= 0.5 and "PRUNED" in states(before)
    assert [trial.params for trial in after.trials[: len(before.trials)]] == [trial.params for trial in before.trials]
    written = {line for record in read_sweep(tmp_path) for line in record.overrides[1:]}
    assert written <= {"+layers=[1,2]", "+layers=[3]", "+width=0.0", "+width=1.0"}


@pytest.mark.parametrize(
    "draw, text",
    [
        (lambda trial: trial.suggest_float("++y", 0, 1), r"draws \+\+y, and an override sets \+y too"),
        (lambda trial: trial.suggest_float("++x", 0, 1), r"draws \+\+x, and an override sets \+x too"),
        (lambda trial: trial.suggest_categorical("+kind", [int]), "which no override can hold"),
        (lambda trial: 1 / 0, "custom_search_space cannot draw a trial: ZeroDivisionError"),
    ],
)
@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_a_custom_space_that_cannot_work_is_refused(tmp_path, draw, text):
    with pytest.raises(LauncherError, match=text):
        search(tmp_path, returns_x, [X, "+y=0.5"], on_draw=lambda trial, _: draw(trial), custom_search_space="math.sin")
    assert not read_sweep(tmp_path)


class OwnSampler(optuna.samplers.RandomSampler):
    pass


@pytest.mark.skipif(not hasattr(hydra.utils, "execution_whitelist"), reason="needs Hydra 1.4")
def test_hydras_whitelist_admits_optunas_classes_and_leaves_others_to_the_user():
    patient = {"_target_": "optuna.pruners.PatientPruner", "patience": 1, "wrapped_pruner": PRUNER}
    own = read_settings(sampler={"_target_": f"{__name__}.OwnSampler"})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        warnings.filterwarnings("error", "(?s).*whitelist")
        assert isinstance(build_sampler(read_settings(metric="x", pruner=patient), 0), optuna.samplers.RandomSampler)
    with pytest.warns(Warning, match="whitelist"):
        assert isinstance(build_sampler(own, 0), OwnSampler)
    with hydra.utils.execution_whitelist("fractions.*"):
        build_sampler(read_settings(), 0)
        with pytest.raises(LauncherError, match="sampler cannot be made"):
            build_sampler(own, 0)
