"""A job's objective and a sweep's winner, from records alone."""

import json
import math

import pytest

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.objective import find_winner, objective_of
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo, read_info

CURVE = [0.5, 0.123456, 0.812345]
ONE_LOSS = SweepInfo(directions=["minimize"])


def record(job, value, status=JobStatus.DONE, **fields):
    return JobRecord(str(job), job, [], "", str(job), status, attempts=1, plain_value=json.dumps(value), **fields)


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
    winner = find_winner([*records, record(2, None, JobStatus.PRUNED, metrics={"score": 9})], info, None)
    assert [[each.jobs for each in part] for part in (winner.best, winner.tied)] == [[[1]], [[3]]]
    assert [each.jobs[0] for each in winner.ranked] == [1, 3, 0, 2] and winner.among.startswith("the 3 jobs")


def test_the_pareto_front_keeps_equal_jobs():
    records = [record(job, value) for job, value in enumerate([[2, 2], [1, 1], [2, 1], [1, 1], [3, 2]])]
    winner = find_winner(records, SweepInfo(directions=["minimize", "maximize"]), None)
    assert [each.jobs for each in winner.best] == [[0], [1], [3]]


def test_repeats_compete_by_their_mean_and_a_final_round_decides_alone():
    def runs(first, values, run=1, **more):
        trial = {"search": "s", "first_job": first, "repeats": 2, **more}
        return [record(first + index, value, trial=trial, run=run) for index, value in enumerate(values)]

    trials = [*runs(0, [0, 9]), *runs(2, [3, 4]), *runs(4, [1]), *runs(6, [1, None])]
    assert [(each.jobs, each.values) for each in find_winner(trials, ONE_LOSS, None).best] == [([2, 3], (3.5,))]
    final = [*runs(8, [8, 8], finalist=2), *runs(10, [6, 7], finalist=0)]
    winner = find_winner(trials + final, ONE_LOSS, None)
    assert winner.is_final and winner.best[0].jobs == [10, 11] and winner.among.startswith("the 2 finalists")
    assert find_winner([*trials, *final, *runs(12, [1, 1], run=2)], ONE_LOSS, None).best[0].jobs == [12, 13]


def test_the_info_of_an_earlier_release_has_no_objective(tmp_path):
    (tmp_path / ".ddp").mkdir()
    (tmp_path / ".ddp/sweep.json").write_text('{"format": 1, "directions": ["minimize"], "metrics": ["loss"]}')
    assert read_info(tmp_path) == SweepInfo(directions=["minimize"], metrics=["loss"], objective=None)
