"""What a search draws: its config first, nothing twice, little that fails, and no more than its budget allows."""

import math
from dataclasses import replace

import optuna
import pytest

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report.notes import gain_note
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.search.budget import Budget
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.search.study import Study
from ddp_launcher.search.trial import JobResult, Trial
from ddp_launcher.store.record import JobRecord, TrialInfo
from ddp_launcher.store.records import read_sweep, write_record
from fake_search import PRUNER, RESUME, X, needs_storage, read_settings, results, returns_x, search, states, statuses


def drawn(sweep_dir):
    return [record.trial.params["+x"] for record in read_sweep(sweep_dir)]


def gain(sweep_dir):
    return gain_note(SweepJobs.read(sweep_dir, is_live=False).winners[0])


def test_the_own_config_runs_first_is_never_pruned_and_joins_the_final_round(tmp_path):
    def task(num, x, seed):
        for step in range(3):
            yield step, {"loss": 10 * x * (1 + seed / 1000)}

    final = {"finalists": 1, "final_params": {"seed": "range(100,103)"}, "metric": "loss", "pruner": PRUNER}
    options = {"space": [X, "+seed=0"], "launcher": RESUME, "sampler": "prior", "own": {"+x": 0.9}, "seed": 0, **final}
    for n_trials in (8, 12):
        search(tmp_path, task, n_trials=n_trials, **options)
    records, found = read_sweep(tmp_path), results(tmp_path)
    assert (records[0].trial.params, records[0].status) == ({"+x": 0.9}, "done") and "pruned" in statuses(tmp_path)
    assert [record.job for record in records if record.trial.is_own_config] == [0, *found.own_jobs]
    assert found.gain == pytest.approx(9 * 1.101 - found.best_value)
    assert 0 < found.gain_interval[0] < found.gain < found.gain_interval[1]
    assert "Tuning gained" in gain(tmp_path)[0] and "95% interval" in gain(tmp_path)[0]


@pytest.mark.parametrize(
    "own, note",
    [({"+x": 0}, "Tuning found nothing better"), ({"+x": 1}, "Part of that is luck"), ({"+x": 2}, ""), ({}, "")],
)
def test_a_gain_is_named_only_over_a_config_that_has_run(tmp_path, own, note):
    search(tmp_path, returns_x, sampler="prior", own=own, n_trials=3)
    assert [note in each for each in gain(tmp_path)] == [True] * bool(note)
    assert "gain_interval" not in results(tmp_path)


@needs_storage
def test_a_second_search_in_a_stored_study_runs_the_own_config_too(tmp_path):
    options = {"storage": f"sqlite:///{tmp_path}/s.db", "study_name": "s", "sampler": "prior", "own": {"+x": 0.5}}
    for name in "ab":
        search(tmp_path / name, returns_x, n_trials=2, **options)
        assert [each.trial.is_own_config for each in read_sweep(tmp_path / name)] == [True, False]


@pytest.mark.parametrize("sampler", ["tpe", "random", "prior"])
def test_no_config_runs_twice_and_a_finite_space_ends_the_search(tmp_path, sampler):
    space, options = ["+x=range(0,0.35,0.1)", "+y=a,b"], {"sampler": sampler, "seed": 0}
    for n_trials in (5, 20, 30):
        search(tmp_path, returns_x, space, RESUME, n_trials=n_trials, **options)
    configs = [(round(each.trial.params["+x"], 9), each.trial.params["+y"]) for each in read_sweep(tmp_path)]
    assert sorted(configs) == [(x, y) for x in (0, 0.1, 0.2, 0.3) for y in "ab"]


def test_a_custom_space_with_branches_and_rejections_is_used_up_exactly():
    def branching(trial):
        if (
            trial.suggest_categorical("kind", ["plain", "deep"]) == "deep"
            and trial.suggest_int("depth", 1, 40) % 10 == 0
        ):
            raise optuna.TrialPruned

    study = Study(read_settings(seed=0), SearchSpace([], suggest_more=branching), "id")
    depths = [info.params.get("depth", 0) for _, _, info in iter(lambda: study.draw(0), None)]
    assert sorted(depths) == [0, *(depth for depth in range(1, 41) if depth % 10)]


def first_fails_and_third_diverges(num, x):
    yield from ()
    assert num != 0
    return math.nan if num == 2 else x


@pytest.mark.parametrize("has_storage", [False, pytest.param(True, marks=needs_storage)])
def test_a_sampler_sees_a_failed_config_as_the_worst_also_after_a_resume(tmp_path, has_storage):
    seen = []
    options = {"storage": f"sqlite:///{tmp_path}/s.db" if has_storage else None, "seed": 0, "launcher": RESUME}
    for n_trials in (8, 9):
        look = lambda trial, sweep: seen.append([each.value for each in trial.study.trials])  # noqa: E731
        study = search(tmp_path, first_fails_and_third_diverges, on_draw=look, n_trials=n_trials, **options)
    expected = [math.inf if num in (0, 2) else x for num, x in enumerate(drawn(tmp_path))]
    assert seen[7:] == [[*expected[:7], None], [*expected[:8], None]]
    assert states(study) == ["FAIL", "COMPLETE", "FAIL", *["COMPLETE"] * 6]


def test_a_lost_node_or_a_cancel_teaches_the_sampler_nothing(tmp_path):
    seen = []
    search(tmp_path, first_fails_and_third_diverges, "+x=0,1,2", n_trials=2, sampler="prior", own={"+x": 0})
    write_record(tmp_path, replace(read_sweep(tmp_path)[0], lost_node=True))
    search(tmp_path, returns_x, "+x=0,1,2", RESUME, lambda trial, sweep: seen.append(states(trial.study)), n_trials=3)
    assert seen[0][0] == "FAIL"
    assert not Trial(range(1), [], None, results={0: JobResult(JobStatus.CANCELLED)}).has_failed_config


def test_without_failures_or_repeats_tpe_draws_as_it_does_alone(tmp_path):
    search(tmp_path, returns_x, sampler="tpe", seed=3, n_trials=14)
    alone = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3, constant_liar=True))
    alone.optimize(lambda trial: trial.suggest_float("+x", 0, 1), n_trials=14)
    assert drawn(tmp_path) == [trial.value for trial in alone.trials]


def record_of(job, *seconds, **trial):
    log = [{"started_at": 0, "seconds": each} for each in seconds]
    info = TrialInfo("id", [], {}, job, **trial)
    return JobRecord(str(job), job, [], "", "", JobStatus.INTERRUPTED, trial=info, attempt_log=log, progress_at=5)


def test_the_budget_counts_every_attempt_of_a_trial_and_reserves_time_for_those_that_run():
    records = [record_of(0, 10, None), record_of(1, 25), record_of(2, 1000, finalist=0)]
    budget = Budget(read_settings(budget_s=100), 2, records)
    running = [Trial(range(job, job + 1), [], None) for job in (3, 4, 5)]
    assert budget.used_s([]) == 40 and [budget.draws_left(running[:count]) for count in range(4)] == [3, 2, 1, 0]
    assert Budget(read_settings(budget_s=100, n_trials=3), 2, records).draws_left([]) == 1
    assert Budget(read_settings(budget_s=40), 2, records).draws_left([]) == 0


def test_each_cell_has_the_budget_for_itself_across_resumes(tmp_path, monkeypatch):
    def task(num, x, method):
        return returns_x(num, x)

    monkeypatch.setattr("ddp_launcher.search.budget._run_time", lambda record: {"a": 1, "b": 10}[record.cell[0][-1]])
    for budget_s, counts in ((25, [25, 3]), (25, [25, 3]), (31, [31, 4])):
        search(tmp_path, task, launcher=RESUME, cells=[("method=a",), ("method=b",)], budget_s=budget_s)
        assert [len(cell.contenders) for cell in SweepJobs.read(tmp_path, is_live=False).table.cells] == counts


@pytest.mark.parametrize("objective, ended", [("best", "done"), ("last", "pruned")])
def test_the_trial_with_the_best_objective_so_far_is_not_pruned(tmp_path, objective, ended):
    def task(num, x):
        for step, loss in enumerate([[3, 2, 2, 2], [1, 9, 9, 9], [2, 9, 9, 9]][num]):
            yield step, {"loss": loss}

    search(tmp_path, task, n_trials=3, metric="loss", objective=objective, pruner=PRUNER)
    assert statuses(tmp_path) == ["done", ended, "pruned"]
