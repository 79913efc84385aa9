"""`for_each`: several searches in one sweep."""

from collections import Counter

import optuna
import pytest

from ddp_launcher import load_results
from ddp_launcher.clean.jobs import choose_jobs_to_keep
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.store.records import read_sweep
from fake_search import RESUME, X, needs_storage, results, search
from fake_sweep import HANG

A, B, C = ((f"method={name}",) for name in "abc")
FINAL = {"finalists": 2, "final_params": {"seed": "100,101"}}
OFFSET = {"a": 0, "b": 10, "c": 20}


def task(num, x, *seed_and_method):
    yield 0, {"loss": x + OFFSET[seed_and_method[-1]]}
    return x + OFFSET[seed_and_method[-1]]


def cells_of(sweep_dir):
    return [record.cell for record in read_sweep(sweep_dir)]


def test_cells_take_turns_and_each_has_its_own_draws_and_winner(tmp_path):
    search(tmp_path, task, cells=[A, B, C], n_trials=4, seed=0)
    assert cells_of(tmp_path) == [A, B, C] * 4
    rows = load_results(tmp_path)
    assert len({row["x"] for row in rows}) == 12
    best = [min((row for row in rows if row["method"] == name), key=lambda row: row["x"])["job"] for name in "abc"]
    assert sorted(best) == [row["job"] for row in rows if row["best"]]
    assert [(each.cell, each.best_jobs) for each in results(tmp_path).cells] == [
        (list(cell), [job]) for cell, job in zip([A, B, C], best, strict=True)
    ]


def test_a_hard_cell_is_not_pruned_for_being_behind_an_easy_one(tmp_path):
    def flat(num, x, method):
        yield from ((step, {"loss": OFFSET[method]}) for step in range(3))

    pruner = {"_target_": "optuna.pruners.MedianPruner", "n_startup_trials": 1}
    search(tmp_path, flat, cells=[A, B], n_trials=3, metric="loss", pruner=pruner)
    assert {record.status for record in read_sweep(tmp_path)} == {"done"}


def test_a_resume_adds_a_cell_and_keeps_one_that_it_does_not_name(tmp_path):
    ran = []

    def noting(num, x, seed, method):
        ran.append(method)
        return task(num, x, method)

    options = {"space": [X, "+seed=0"], "launcher": RESUME, "n_trials": 3, **FINAL}
    search(tmp_path, noting, cells=[A, B], **options)
    before, ran[:] = list(results(tmp_path).cells), []
    search(tmp_path, noting, cells=[C, B], **options)
    assert ran == ["c"] * 7 and list(results(tmp_path).cells)[:2] == before
    assert [winner.is_final and len(winner.best) for winner in SweepJobs.read(tmp_path, is_live=False).winners] == [
        1
    ] * 3
    assert len({record.job for record in read_sweep(tmp_path)}) == 21
    with pytest.raises(LauncherError, match="for_each=method, and this one has null"):
        search(tmp_path, noting, **options)


def test_a_cell_that_only_fails_stops_no_other_and_a_resume_tries_it_again(tmp_path):
    def broken(num, x, method):
        assert method != "b"
        yield from ()
        return x

    with pytest.raises(JobError, match=r"^method=b: No trial of the search has given a result"):
        search(tmp_path, broken, cells=[A, B], n_trials=7)
    assert Counter(cells_of(tmp_path)) == {A: 7, B: 5}
    assert ["best_value" in each for each in results(tmp_path).cells] == [True, False]
    search(tmp_path, task, launcher=RESUME, cells=[A, B], n_trials=7)
    assert Counter(row["status"] for row in load_results(tmp_path)) == {"done": 14}


def test_a_final_round_runs_beside_another_cells_trials(tmp_path):
    sweeps = []

    def slow_b(num, x, seed, method):
        if seed == 101 and method == "a":
            sweeps[0].cancel_job(1)
        return iter([HANG]) if num == 1 else task(num, x, method)

    options = {"cells": [A, B], "n_trials": 2, **FINAL, "finalists": 1}
    search(tmp_path, slow_b, [X, "+seed=0"], {"n_jobs": 2}, lambda trial, sweep: sweeps.append(sweep), **options)
    assert [record.cell for record in read_sweep(tmp_path) if record.is_final_run] == [A, A, B, B]


@needs_storage
def test_each_cell_has_a_stored_study_of_its_own(tmp_path):
    options = {"storage": f"sqlite:///{tmp_path}/s.db", "study_name": "paper"}
    for cells, n_trials in (([A], 2), ([A, B], 3)):
        search(tmp_path, task, launcher=RESUME, cells=cells, n_trials=n_trials, **options)
    studies = optuna.get_all_study_summaries(options["storage"])
    assert {each.study_name: each.n_trials for each in studies} == {"paper method=a": 3, "paper method=b": 3}
    assert all(each.user_attrs["winner"]["best_value"] == each.best_trial.value for each in studies)


def test_clean_keeps_the_best_of_each_cell_and_all_of_a_cell_with_too_few(tmp_path):
    def one_result_in_c(num, x, method):
        assert method != "c" or num == 2
        return (yield from task(num, x, method))

    search(tmp_path, one_result_in_c, cells=[A, B, C], n_trials=3)
    sweep = SweepJobs.read(tmp_path, is_live=False)
    assert set(choose_jobs_to_keep(sweep, 1, None, False).best) == {each.best[0].records[0] for each in sweep.winners}
    choice = choose_jobs_to_keep(sweep, 2, None, False)
    assert Counter(record.cell for record in choice.best) == {A: 2, B: 2}
    assert [record.cell for record in choice.spared] == [C] * 3
    with pytest.raises(LauncherError, match="only 3 in any cell"):
        choose_jobs_to_keep(sweep, 4, None, False)


def test_clean_spares_a_final_round_while_a_new_search_has_only_trials(tmp_path):
    search(tmp_path, task, [X, "+seed=0"], cells=[B], n_trials=2, **FINAL)
    search(tmp_path, lambda num, x, seed, method: task(num, x, "a"), [X, "+seed=0"], cells=[B], n_trials=1)
    choice = choose_jobs_to_keep(SweepJobs.read(tmp_path, is_live=False), 1, None, False)
    assert [record.is_final_run for record in choice.spared] == [True] * 4


@pytest.mark.parametrize(
    "space, best, edge",
    [
        ("+x=1,2,3", 1, "lower"),
        ("+x=range(1,4)", 3, "upper"),
        ("+x=range(1,4)", 2, None),
        ("+x=1,2", 1, None),
        ("+x=0,1,2", 0, None),
        ("+x=interval(0,1)", 0.01, None),
        ("+x=interval(-1,0)", 0.0, "upper"),
        ("+x=tag(log,interval(0.0001,1))", 0.00012, "lower"),
        ("+x=tag(log,interval(0.0001,1))", 0.01, None),
    ],
)
def test_a_winner_at_the_edge_of_its_range_is_named(tmp_path, space, best, edge):
    def distance(num, x):
        yield from ()
        return abs(x - best)

    search(tmp_path, distance, space, sampler="prior", own={"+x": best}, n_trials=2)
    assert results(tmp_path).get("at_edge") == (edge and {"+x": edge})
