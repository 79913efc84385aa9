"""A search with `mean_over`, and its final round."""

import functools
import statistics

import pytest

from ddp_launcher import load_results
from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.store.records import read_sweep
from ddp_launcher.store.table import make_table
from fake_search import PRUNER, RESUME, X, results, search, states, statuses
from fake_sweep import HANG

SEEDS, MEAN = [X, "+seed=0,1,2"], {"mean_over": ("seed",)}
FINAL = {"finalists": 2, "final_params": {"seed": "range(100,103)"}, "seed": 0}


def noisy(num, x, seed):
    yield from ()
    return x + seed


def test_the_sampler_gets_the_mean_of_the_repeats(tmp_path):
    study = search(tmp_path, noisy, SEEDS, {**MEAN, "n_jobs": 4}, n_trials=3)
    assert [list(trial.params) for trial in study.trials] == [["+x"]] * 3
    assert [trial.value for trial in study.trials] == pytest.approx([trial.params["+x"] + 1 for trial in study.trials])
    first = 3 * study.best_trial.number
    assert results(tmp_path).best_value == study.best_value and results(tmp_path).best_jobs == [
        first,
        first + 1,
        first + 2,
    ]
    assert [record.overrides[1] for record in read_sweep(tmp_path)] == ["+seed=0", "+seed=1", "+seed=2"] * 3


def test_repeats_run_side_by_side_and_the_next_trial_takes_the_slot_that_they_leave(tmp_path):
    sweeps = []

    def task(num, x, seed):
        if num == 3:  # it starts while the first trial's three jobs hang
            for job in range(3):
                sweeps[0].cancel_job(job)
        return iter([HANG]) if num < 3 else noisy(num, x, seed)

    search(tmp_path, task, SEEDS, {**MEAN, "n_jobs": 4}, lambda trial, sweep: sweeps.append(sweep), n_trials=2)
    assert statuses(tmp_path) == ["cancelled"] * 3 + ["done"] * 3


@pytest.mark.parametrize(
    "launcher, state", [({}, "FAIL"), ({"on_failure": "ignore", "failure_value": -99}, "COMPLETE")]
)
def test_a_trial_with_a_failed_repeat_cannot_win(tmp_path, launcher, state):
    def task(num, x, seed):
        yield from ()
        assert num != 1
        return num

    study = search(tmp_path, task, SEEDS, {**MEAN, **launcher}, n_trials=2)
    assert states(study) == [state, "COMPLETE"] and results(tmp_path).best_jobs == [3, 4, 5]


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_the_pruner_judges_the_mean_of_the_repeats(tmp_path, n_jobs):
    def task(num, x, seed):
        loss = [[9, 0, 0], [9, 9, 0]][num // 3][seed]  # only the second trial's mean is above the threshold
        yield from ((step, {"loss": loss}) for step in range(6))

    study = search(tmp_path, task, SEEDS, {**MEAN, "n_jobs": n_jobs}, n_trials=2, metric="loss", pruner=PRUNER)
    assert states(study) == ["COMPLETE", "PRUNED"] and study.trials[1].intermediate_values[0] == 6
    assert statuses(tmp_path)[:3] == ["done"] * 3 and "pruned" in statuses(tmp_path)[3:]
    assert results(tmp_path).best_jobs == [0, 1, 2]


def interrupted_at(job, task, ran):
    """The task and an `on_draw`, with which the sweep is stopped the first time that this job runs."""
    sweeps = []

    def stopping(num, x, seed):
        ran.append(num)
        if num == job and ran.count(job) == 1:
            sweeps[0].stop(StopReason.INTERRUPT, "The test")
            yield HANG
        return (yield from task(num, x, seed))

    return stopping, lambda trial, sweep: sweeps.append(sweep)


def test_a_resume_runs_only_the_missing_repeats(tmp_path):
    task, on_draw = interrupted_at(4, noisy, ran := [])
    for _ in range(2):
        study = search(tmp_path, task, SEEDS, {**MEAN, **RESUME}, on_draw, n_trials=3)
    assert ran == [0, 1, 2, 3, 4, 4, 5, 6, 7, 8] and states(study) == ["COMPLETE"] * 3
    with pytest.raises(LauncherError, match=r"with hydra\.launcher\.mean_over=seed"):
        search(tmp_path, task, SEEDS, RESUME)


def lucky(num, x, seed):
    """On the search's seed a low x looks best, and on fresh seeds a high x is."""
    yield from ()
    return x if seed == 0 else seed - x


def final_runs(sweep_dir):
    return [record for record in make_table(read_sweep(sweep_dir)).jobs if record.is_final_run]


def test_the_winner_and_its_score_come_from_the_final_round_alone(tmp_path):
    study = search(tmp_path, lucky, [X, "+seed=0"], n_trials=4, **FINAL)
    best, second = sorted(trial.params["+x"] for trial in study.trials)[:2]
    expected = [[f"+x={x}", f"+seed={seed}"] for x in (best, second) for seed in (100, 101, 102)]
    assert [record.overrides for record in final_runs(tmp_path)] == expected and len(study.trials) == 4
    found = results(tmp_path)
    assert (found.best_params, found.best_jobs) == ({"+x": second}, [7, 8, 9])
    assert found.best_value == pytest.approx(101 - second) == statistics.mean(found.interval)
    # Student's t with 2 degrees of freedom, at 1 - 0.025 / 2 for a winner out of two; the scores' deviation is 1.
    assert found.interval[1] - found.best_value == pytest.approx(6.2053 / 3**0.5, abs=1e-3)


@pytest.mark.parametrize("direction, sign", [("minimize", 1), ("maximize", -1)])
def test_a_trial_that_was_pruned_close_behind_the_best_is_a_finalist_and_runs_to_its_end(tmp_path, direction, sign):
    curves = [[4.9, 2, 1], [5, 4, 3], [9, 9, 9], [5.1, 2, 1]]

    def task(num, x, seed):
        yield from ((step, {"loss": sign * loss}) for step, loss in enumerate(curves[min(num, 3)]))

    pruner = {**PRUNER, "lower": -5}
    search(tmp_path, task, [X, "+seed=0"], n_trials=4, metric="loss", direction=direction, pruner=pruner, **FINAL)
    assert statuses(tmp_path) == ["done", "done", "pruned", "pruned"] + ["done"] * 6
    assert [record.trial.finalist for record in final_runs(tmp_path)] == [0, 0, 0, 3, 3, 3]


@pytest.mark.parametrize("is_requeued", [False, True])
def test_the_final_round_resumes_and_a_requeue_does_not_open_the_search_again(tmp_path, is_requeued):
    def fails_once(num, x, seed):
        assert num != 3 or ran.count(3) > 1
        return (yield from lucky(num, x, seed))

    task, on_draw = interrupted_at(7, fails_once, ran := [])
    search(tmp_path, task, [X, "+seed=0"], on_draw=on_draw, n_trials=3, **FINAL)
    assert not (tmp_path / "optimization_results.yaml").exists()
    launcher = {**RESUME, "folder_kind": functools.partial(SweepFolder, is_requeued=is_requeued)}
    search(tmp_path, task, [X, "+seed=0"], launcher, n_trials=9 if is_requeued else 3, **FINAL)
    assert ran == [*range(8), *[3] * (not is_requeued), 7, 8] and results(tmp_path).best_jobs == [6, 7, 8]


def test_a_trial_of_the_config_before_an_edit_cannot_win_while_it_waits_to_run_again(tmp_path):
    def last_is_best(num, x, seed):
        yield from ()
        assert (num, seed) != (1, 1)
        return -num

    def starred():
        return [row["job"] for row in load_results(tmp_path) if row["best"]]

    search(tmp_path, last_is_best, [X, "+seed=0"], n_trials=3)
    search(tmp_path, last_is_best, [X, "+seed=1"], {**RESUME, "on_failure": "stop"}, n_trials=3)
    assert starred() == results(tmp_path).best_jobs == [0]
    search(tmp_path, last_is_best, [X, "+seed=0"], RESUME, n_trials=3)
    assert starred() == results(tmp_path).best_jobs == [2]


def test_more_trials_lead_to_a_new_final_round_that_keeps_the_runs_it_can(tmp_path):
    ran = []

    def task(num, x, seed):
        ran.append(num)
        yield from ()
        return {0: 2, 1: 3, 8: 1}.get(num, -num)

    for n_trials in (2, 3):
        search(tmp_path, task, [X, "+seed=0"], RESUME, n_trials=n_trials, **FINAL)
    assert ran == list(range(12)) and results(tmp_path).best_jobs == [9, 10, 11]
    assert results(tmp_path).among.startswith("the 2 finalists")


def test_the_best_params_are_those_that_the_final_round_has_run(tmp_path):
    final = {"seed": "100,101", "epochs": 100}
    search(tmp_path, noisy, ["+x=1,2", "+seed=0,1", "+epochs=2,3"], n_trials=1, finalists=1, final_params=final)
    assert results(tmp_path).best_params in [{"+x": x, "+epochs": 100} for x in (1, 2)]


def test_a_final_round_without_a_whole_finalist_names_no_winner(tmp_path):
    with pytest.raises(JobError, match="No finalist has a result"):
        search(
            tmp_path,
            lambda num, x, seed: noisy(num, None if seed == 101 else x, seed),
            SEEDS,
            MEAN,
            n_trials=2,
            **FINAL,
        )
    assert not (tmp_path / "optimization_results.yaml").exists()


@pytest.mark.parametrize(
    "space, values, text",
    [
        ([X, "+seed=interval(0,9)"], {}, "mean_over needs a list of values"),
        (SEEDS, {"finalists": 2}, "needs fresh seeds in final_params"),
        (SEEDS, {**FINAL, "final_params": {"seed": "range(2,5)"}}, r"has \+seed=2, which the search's own trials use"),
        ([X], {**FINAL, "final_params": {"seed": "range(5)"}}, "has seed=0, which the search's own trials use"),
        (SEEDS, {**FINAL, "final_params": {"+epochs": 100}}, r"has \+seed=0, which the search's own trials use"),
        (SEEDS, {**FINAL, "final_params": {"seed": 1}}, r"has \+seed=1, which the search's own trials use"),
        ([X, "+fold=3,4"], {**FINAL, "final_params": {"fold": "4,5"}}, r"has \+fold=4, which the search's own"),
        ([X, "+seed=range(0,2000000000)"], FINAL, r"has \+seed=100, which the search's own trials use"),
        ([X, "+seed=range(90.0,110.0,0.5)"], FINAL, r"has \+seed=100, which"),
        ([X, "+seed=shuffle(range(90,110))"], FINAL, r"has \+seed=100, which"),
        ([X, "+seed=range(111,90,-5)"], FINAL, r"has \+seed=101, which"),
        ([X, "+seed=range(111.0,90.0,-5.0)"], FINAL, r"has \+seed=101, which"),
        ([X, "+seed=range(0.7,0.95,0.1)"], {**FINAL, "final_params": {"seed": "0.8,5"}}, r"has \+seed=0.8, which"),
        ([X, "+seed=int(interval(0,100))"], FINAL, r"has \+seed=100, which the search's own trials use"),
        ([X], {**FINAL, "final_params": {"seed": 0}}, "has seed=0, which the search's own trials use"),
        ([X], {**FINAL, "final_params": {"seed": 0, "+epochs": 9}}, "has seed=0, which the search's own trials use"),
        ([X, "+fold=3"], {**FINAL, "final_params": {"fold": 3}}, r"has \+fold=3, which the search's own trials use"),
        (SEEDS, {**FINAL, "final_params": {"seed": [100, 101]}}, "write seed: '100,101'"),
        (SEEDS, {**FINAL, "final_params": "seed"}, "final_params=seed is not valid"),
        (SEEDS, {**FINAL, "direction": ["minimize"] * 2}, "finalists needs one objective"),
    ],
)
def test_refusals(tmp_path, space, values, text):
    launcher = MEAN if space == SEEDS or "mean_over" in text else {}
    with pytest.raises(LauncherError, match=text):
        search(tmp_path, noisy, space, launcher, **values)
    assert not read_sweep(tmp_path)


@pytest.mark.parametrize(
    "seeds, final_params",
    [
        ("+seed=range(0,100)", {"seed": "range(100,103)"}),
        ("+seed=range(1,200,2)", {"seed": "100,102"}),
        ("+seed=0", {"seed": 100, "+epochs": 9}),
    ],
)
def test_seeds_next_to_those_of_the_search_are_fresh(tmp_path, seeds, final_params):
    search(tmp_path, noisy, [X, seeds], n_trials=2, finalists=1, final_params=final_params)
    assert results(tmp_path).best_value > 100
