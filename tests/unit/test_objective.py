"""A job's objective and a sweep's winner, from records alone."""

import json
import math
from dataclasses import replace

import pytest

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import find_winner, objective_of
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.store.sweep_info import SweepInfo, read_info
from ddp_launcher.store.table import make_table

CURVE = [0.5, 0.123456, 0.812345]
ONE_LOSS = SweepInfo(directions=["minimize"])


def record(job, value, status=JobStatus.DONE, **fields):
    return JobRecord(str(job), job, [], "", str(job), status, attempts=1, plain_value=json.dumps(value), **fields)


def winner_of(records, info=ONE_LOSS):
    return find_winner(make_table(records).cells[0], info, None)


def runs(first, values, run=1, search="s", **more):
    """The jobs of one trial, or of one finalist."""
    trial = TrialInfo(search, [], {}, first, repeats=2, **more)
    jobs = (record(first + index, value, trial=trial, run=run, first_run=run) for index, value in enumerate(values))
    return [replace(job, id=f"{job.job}-{run}") for job in jobs]


def objective(rule, value, status=JobStatus.DONE, curve=CURVE, direction="minimize"):
    job = record(0, value, status, metrics={"loss": curve[-1]} if curve else {"other": 1})
    info = SweepInfo(directions=[direction], metrics=["loss"], objective=rule)
    return objective_of(job, info, lambda _: {"loss": list(enumerate(curve))})


@pytest.mark.parametrize(
    "rule, returned, expected",
    [
        ("auto", {"loss": 7}, 7),
        ("auto", {"loss": "0.25"}, 0.25),
        ("auto", {"size": 7}, 0.812345),
        ("auto", None, 0.812345),
        ("auto", "best.ckpt", 0.812345),
        ("auto", 0.123456, 0.123456),
        ("auto", 0.12, 0.12),
        ("auto", 0.8123, 0.8123),
        ("auto", 0.12349999696016312, 0.12349999696016312),  # rounded to four places, as a float32
        ("returned", 42, 42),
        ("returned", {"loss": 7}, 7),
        ("last", {"loss": 7}, 0.812345),
        ("best", 42, 0.123456),
        (None, 42, 0.812345),
        (None, {"loss": 7}, 7),
    ],
)
def test_which_value_is_the_objective(rule, returned, expected):
    assert objective(rule, returned).values == (expected,)


@pytest.mark.parametrize("returned, curve", [(42, CURVE), (0.5, CURVE), (0, [0.003]), (1, [0.97]), (0.3, [])])
def test_any_other_number_is_ambiguous(returned, curve):
    found = objective("auto", returned, curve=curve)
    assert found.is_ambiguous and found.values is None


@pytest.mark.parametrize(
    "rule, returned, best_by, status, expected",
    [
        ("auto", None, "loss", JobStatus.DONE, (0.123456,)),
        ("auto", 0.812345, "loss", JobStatus.DONE, (0.812345,)),
        ("last", None, "loss", JobStatus.DONE, (0.812345,)),
        ("auto", None, "accuracy", JobStatus.DONE, None),
        ("auto", None, "accuracy", JobStatus.PRUNED, (0.812345,)),
    ],
)
def test_a_framework_that_keeps_its_best_model(rule, returned, best_by, status, expected):
    job = record(0, returned, status, metrics={"loss": CURVE[-1]}, best_by={"loss": best_by})
    info = SweepInfo(directions=["minimize"], metrics=["loss"], objective=rule)
    found = objective_of(job, info, lambda _: {"loss": list(enumerate(CURVE))})
    assert (found.values, found.is_ambiguous) == (expected, expected is None)


def test_jobs_without_an_objective_have_a_reason():
    assert "hydra.sweeper.metric=loss (it has: other)" in objective("auto", None, curve=[]).problem
    assert "objective=returned needs" in objective("returned", None).problem
    assert "is no number" in objective("auto", {"loss": "low"}).problem
    assert objective("auto", math.nan).problem == objective("last", 1, curve=[1, math.nan]).problem
    assert "Return a number" in objective_of(record(0, [1, 2]), ONE_LOSS, None).problem


def test_the_best_value_follows_the_direction_and_a_pruned_job_has_its_logged_value():
    assert objective("best", None, curve=[math.nan, 2, 1], direction="maximize").values == (2,)
    assert objective("returned", None, JobStatus.PRUNED).values == (0.812345,)


def test_a_tie_goes_to_the_lowest_job_number_and_a_pruned_job_never_wins():
    info = SweepInfo(directions=["maximize"], metrics=["score"], objective="auto")
    records = [record(job, None, metrics={"score": score}) for job, score in [(3, 2), (1, 2), (0, 1)]]
    winner = winner_of([*records, record(2, None, JobStatus.PRUNED, metrics={"score": 9})], info)
    assert [[each.jobs for each in part] for part in (winner.best, winner.tied)] == [[[1]], [[3]]]
    assert [each.jobs[0] for each in winner.ranked] == [1, 3, 0, 2] and winner.among.startswith("the 3 jobs")


def test_the_pareto_front_keeps_equal_jobs():
    records = [record(job, value) for job, value in enumerate([[2, 2], [1, 1], [2, 1], [1, 1], [3, 2]])]
    winner = winner_of(records, SweepInfo(directions=["minimize", "maximize"]))
    assert [each.jobs for each in winner.best] == [[0], [1], [3]]


def test_repeats_compete_by_their_mean_and_a_final_round_decides_alone():
    trials = [*runs(0, [0, 9]), *runs(2, [3, 4]), *runs(4, [1]), *runs(6, [1, None])]
    assert [(each.jobs, each.values) for each in winner_of(trials).best] == [([2, 3], (3.5,))]
    final = [*runs(8, [8, 8], finalist=2, finalists=[2, 0]), *runs(10, [6, 7], finalist=0, finalists=[2, 0])]
    winner = winner_of(trials + final)
    assert winner.is_final and winner.best[0].jobs == [10, 11] and winner.among.startswith("the 2 finalists")
    assert winner_of([*trials, *final, *runs(12, [1, 1], run=2)]).best[0].jobs == [10, 11]


def test_no_winner_is_named_once_a_trial_has_changed_since_the_final_round():
    trials, final = [*runs(0, [1, 1]), *runs(2, [2, 2])], runs(4, [3, 3], finalist=0, finalists=[0])
    again = replace(trials[2], id="rerun", replaces=[trials[2].id])
    assert winner_of([*trials, *final, replace(again, status=JobStatus.FAILED)]).best[0].jobs == [4, 5]
    outdated = [replace(each, outdated_in=2) for each in trials]
    for changed in ([*trials, again], [*outdated, *runs(0, [5, 5], run=2)]):
        winner = winner_of([*changed, *final])
        assert not winner.best and "trials have changed" in winner.withheld


def test_a_search_with_a_suspect_job_names_no_winner():
    first, second = runs(2, [2, 2])
    winner = winner_of([*runs(0, [1, 1]), first, replace(second, status=JobStatus.SUSPECT)])
    assert (winner.best, winner.withheld) == ([], "job 3 is suspect")


@pytest.mark.parametrize("status, best", [(JobStatus.RUNNING, 1), (JobStatus.FAILED, 1), (JobStatus.DONE, 5)])
def test_an_older_search_wins_until_the_newer_has_a_result(status, best):
    newer = [replace(each, status=status) for each in runs(0, [5, 5], run=2, search="new")]
    assert winner_of([*runs(0, [1, 1]), *newer]).best[0].values == (best,)


def test_the_info_of_an_earlier_release_has_no_objective(tmp_path):
    (tmp_path / ".ddp").mkdir()
    (tmp_path / ".ddp/sweep.json").write_text('{"format": 1, "directions": ["minimize"], "metrics": ["loss"]}')
    assert read_info(tmp_path) == SweepInfo(directions=["minimize"], metrics=["loss"], objective=None)


@pytest.mark.parametrize(
    "curve, is_ambiguous",
    [
        ([(0, 5), (0, 7), (1, 4), (1, 3)], True),
        ([(0, 5), (1, 1), (0, 9), (1, 3)], True),
        ([(0, 5), (0, 5), (1, 3)], False),
    ],
)
def test_a_collected_objective_with_two_values_for_a_step_is_ambiguous(curve, is_ambiguous):
    record = JobRecord("0", 0, [], "", "", JobStatus.DONE, metrics={"loss": 3}, collected=["loss"])
    for rule, expected in (("auto", is_ambiguous), ("last", False)):
        info = SweepInfo(directions=["minimize"], metrics=["loss"], objective=rule)
        assert objective_of(record, info, lambda _: {"loss": curve}).is_ambiguous == expected
