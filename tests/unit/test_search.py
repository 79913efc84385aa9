"""The search, on a real `Sweep` whose node runs no process."""

import contextlib
import itertools
import json
import threading
import time
from dataclasses import replace

import optuna
import pytest

from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.search import results_file
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.store.records import read_sweep, write_record
from fake_search import PRUNER, RESUME, X, needs_storage, results, returns_x, search, states, statuses
from fake_sweep import HANG


def test_a_trial_is_drawn_when_a_slot_is_free_and_knows_the_results_so_far(tmp_path):
    known = []

    def on_draw(trial, sweep):
        known.append(states(trial.study).count("COMPLETE"))
        if trial.number == 4:
            sweep.cancel_job(0)

    def task(num, x):
        return iter([HANG]) if num == 0 else returns_x(num, x)

    study = search(tmp_path, task, launcher={"n_jobs": 2}, on_draw=on_draw, n_trials=5)
    assert known == [0, 0, 1, 2, 3] and states(study) == ["FAIL"] + ["COMPLETE"] * 4
    assert results(tmp_path).best_value == min(trial.params["+x"] for trial in study.trials[1:])


def test_the_pruner_ends_a_trial_at_its_step(tmp_path):
    def task(num, x):
        for step in range(4):
            yield step, {"loss": step * 3 * num, "other": 99}

    study = search(tmp_path, task, n_trials=3, metric="loss", pruner=PRUNER)
    assert statuses(tmp_path) == ["done", "pruned", "pruned"]
    assert [list(trial.intermediate_values.values()) for trial in study.trials] == [[0] * 4, [0, 3, 6], [0, 6]]


@pytest.mark.parametrize("has_storage", [False, pytest.param(True, marks=needs_storage)])
@pytest.mark.parametrize("slow_status", ["running", "done"])
def test_the_pruner_answers_while_another_job_waits_for_the_disk(tmp_path, slow_status, has_storage):
    second_is_drawn, disk_is_slow, disk_answers = threading.Event(), threading.Event(), threading.Event()
    studies, told_meanwhile = [], []

    class SlowFolder(SweepFolder):
        def save(self, record, pickled_value=None):
            if record.job == 1:
                second_is_drawn.set()
                assert record.status != "running" or disk_is_slow.wait(60)
            elif record.status != "waiting":
                assert second_is_drawn.wait(60)
                if record.status == slow_status:
                    disk_is_slow.set()
                    assert disk_answers.wait(60)
            super().save(record, pickled_value)

    def task(num, x):
        yield from ((step, {"loss": loss}) for step, loss in enumerate([1, 2]))
        if num == 1:
            told_meanwhile.append(states(studies[0])[0])
            disk_answers.set()
        return 1  # the best value, which only the curve shows

    options = {"metric": "loss", "pruner": PRUNER, "storage": f"sqlite:///{tmp_path}/s.db" if has_storage else None}
    launcher = {"n_jobs": 2, "folder_kind": SlowFolder}
    study = search(tmp_path, task, X, launcher, lambda trial, _: studies.append(trial.study), n_trials=2, **options)
    assert [trial.value for trial in study.trials] == [1, 1]
    assert told_meanwhile == ["COMPLETE" if slow_status == "done" and not has_storage else "RUNNING"]


def test_trials_without_a_usable_objective_fail_with_the_reason(tmp_path, caplog):
    def task(num, x):
        yield 0, {"loss": 100}
        yield 1, {"loss": x}
        assert num != 1
        return [{"size": 0}, None, {"size": float("nan")}, None, {"size": "big"}, {"size": -5}][num]

    study = search(tmp_path, task, n_trials=6, metric=["loss", "size"], direction=["minimize", "maximize"])
    assert states(study) == ["COMPLETE", "FAIL", "FAIL", "FAIL", "FAIL", "COMPLETE"]
    assert "its objective is NaN" in caplog.text and "logged hydra.sweeper.metric=size" in caplog.text
    first, last = study.trials[0].params["+x"], study.trials[5].params["+x"]
    front = [[first, 0], [last, -5]] if last < first else [[first, 0]]
    assert [list(solution["values"]) for solution in results(tmp_path).solutions] == front


def test_too_many_failures_end_the_search(tmp_path):
    with pytest.raises(JobError, match=r"2 trials failed: more than hydra\.sweeper\.max_failure_rate"):
        search(tmp_path, lambda num, x: returns_x(num, None if num else x), n_trials=10, max_failure_rate=0.1)
    assert len(statuses(tmp_path)) == 3


def test_a_search_without_a_result_fails_and_the_older_search_stays_until_a_newer_has_one(tmp_path):
    search(tmp_path, returns_x, n_trials=1)
    before = (path := tmp_path / "optimization_results.yaml").read_text()
    with pytest.raises(JobError, match="No trial of the search has given a result"):
        search(tmp_path, crashes, n_trials=2)
    assert path.read_text() == before and statuses(tmp_path) == ["done", "failed", "failed"]
    with pytest.raises(JobError, match="No trial of the search has given a result"):
        search(tmp_path, lambda num, x: returns_x(num, None), n_trials=2)
    assert path.read_text() == before and statuses(tmp_path) == ["done"] * 3
    search(tmp_path, returns_x, n_trials=2)
    assert [each.read_text() for each in tmp_path.glob("earlier/*optimization_results.yaml")] == [before]
    assert path.read_text() != before and statuses(tmp_path) == ["done"] * 2


@pytest.mark.parametrize("looks", range(2, 8))
def test_the_search_ends_at_whichever_look_its_deadline_passes(tmp_path, monkeypatch, looks):
    class Clock:
        monotonic = itertools.chain([time.monotonic()] * looks, itertools.repeat(float("inf"))).__next__

    monkeypatch.setattr("ddp_launcher.search.searches.time", Clock)
    study = search(tmp_path, returns_x, n_trials=100, timeout_s=1000)
    assert set(states(study)) == {"COMPLETE"} and len(study.trials) < looks


@pytest.mark.parametrize("has_storage", [False, pytest.param(True, marks=needs_storage)])
def test_resume_rebuilds_the_study_and_runs_only_the_interrupted_trial_again(tmp_path, has_storage):
    ran, sweeps = [], []

    def task(num, x):
        ran.append((num, x))
        assert num != 2
        is_resumed = ran.count((num, x)) > 1
        if not is_resumed:
            yield 0, {"loss": 9 if num == 1 else x}
        if num == 3 and not is_resumed:
            sweeps[-1].stop(StopReason.INTERRUPT, "The test")
            yield HANG
        yield 1, {"loss": x}

    def run(n_trials, space=X):
        options = {"metric": "loss", "pruner": PRUNER, "seed": 0, "study_name": "named", "n_trials": n_trials}
        options["storage"] = f"sqlite:///{tmp_path}/study.db" if has_storage else None
        return search(tmp_path, task, space, {"resume": True}, lambda _, sweep: sweeps.append(sweep), **options)

    run(5)
    study = run(6)
    assert [num for num, _ in ran] == [0, 1, 2, 3, 3, 4, 5] and len({x for _, x in ran}) == 6
    assert statuses(tmp_path) == ["done", "pruned", "failed", "done", "done", "done"]
    curves = [(trial.state.name, len(trial.intermediate_values)) for trial in study.trials]
    abandoned = [("FAIL", 1)] * has_storage
    assert curves == [("COMPLETE", 2), ("PRUNED", 1), ("FAIL", 0), *abandoned, *[("COMPLETE", 2)] * 3]
    with pytest.raises(LauncherError, match="Use the same space"):
        run(6, "+x=interval(0,2)")


def overfits(returns):
    """Trial 1 has the best checkpoint, and trial 0 the best last value."""

    def task(num, x):
        curve = [[0.9, 0.6, 0.5], [0.5, 0.1, 0.8]][num % 2]
        yield from ((step, {"loss": loss, "accuracy": 1 - loss}) for step, loss in enumerate(curve))
        return returns(num, curve)

    return task


@pytest.mark.parametrize("pruner", ["none", "median"])
def test_the_log_the_file_and_the_study_name_one_winner_with_or_without_a_pruner(tmp_path, caplog, pruner):
    caplog.set_level("INFO")
    study = search(tmp_path, overfits(lambda num, curve: min(curve)), n_trials=4, metric="loss", pruner=pruner)
    found = results(tmp_path)
    assert (found.best_value, found.best_jobs, found.tied_jobs) == (0.1, [1], [3])
    assert study.best_trial.params == found.best_params and study.user_attrs["winner"]["best_jobs"] == [1]
    (tmp_path / "optimization_results.yaml").unlink()
    results_file.refresh(tmp_path)
    assert results(tmp_path) == found
    assert "that ran to their end: job 1, with the lowest loss, 0.1 (tied with job 3)" in caplog.text


@pytest.mark.parametrize("has_storage", [False, pytest.param(True, marks=needs_storage)])
@pytest.mark.parametrize("objective, best", [("returned", 40), ("last", 0.5), ("best", 0.1)])
def test_an_ambiguous_trial_stops_the_search_and_a_resume_keeps_it(tmp_path, objective, best, has_storage):
    ran = []
    task = overfits(lambda num, curve: ran.append(num) or 42 - num)
    options = {"n_trials": 3, "metric": "loss", "storage": f"sqlite:///{tmp_path}/s.db" if has_storage else None}
    for _ in range(2):
        with pytest.raises(LauncherError, match=r"returned 42, but logged loss last as 0.5.*sweeper\.objective="):
            search(tmp_path, task, launcher=RESUME, **options)
    study = search(tmp_path, task, launcher=RESUME, objective=objective, **options)
    assert ran == [0, 1, 2] and results(tmp_path).best_value == study.best_value == best
    assert states(study).count("COMPLETE") == 3


@needs_storage
def test_another_objective_needs_a_new_study_if_it_changes_a_stored_value(tmp_path):
    task, storage = overfits(lambda num, curve: None), f"sqlite:///{tmp_path}/s.db"
    options = {"launcher": RESUME, "metric": "loss", "storage": storage, "n_trials": 2}
    search(tmp_path, task, **options)
    with pytest.raises(LauncherError, match="Resume with a new study_name"):
        search(tmp_path, task, objective="best", **options)
    search(tmp_path, None, objective="best", study_name="new", **options)
    assert optuna.load_study(study_name="new", storage=storage).best_value == results(tmp_path).best_value == 0.1


@pytest.mark.parametrize("change", [{"metric": "accuracy"}, {"direction": "maximize"}, {"metric": None}])
def test_a_resume_with_another_metric_or_direction_is_refused(tmp_path, change):
    search(tmp_path, overfits(lambda num, curve: None), n_trials=1, metric="loss")
    with pytest.raises(LauncherError, match=f"continues a search with hydra.sweeper.{next(iter(change))}="):
        search(tmp_path, None, launcher=RESUME, **{"metric": "loss", **change})


def edit_records(sweep_dir, edit):
    for path in [*jobs_dir(sweep_dir).glob("*.json"), sweep_dir / ".ddp/sweep.json"]:
        edit(data := json.loads(path.read_text()))
        path.write_text(json.dumps(data))


def test_a_search_of_the_last_release_goes_on_with_its_objective_but_without_its_curves(tmp_path):
    def as_released(data):
        for name in ("objective", "id", "first_run", "replaces", "outdated_in", "attempt_log"):
            data.pop(name, None)
        data["format"] = 1
        data["trial"] = data.get("trial") and {name: data["trial"][name] for name in ("search", "space", "params")}

    task, options = overfits(lambda num, curve: 42), {"metric": "loss", "pruner": "successive_halving"}
    before = search(tmp_path, task, n_trials=2, objective="last", **options)
    edit_records(tmp_path, as_released)
    for n_trials in (3, 4):
        study = search(tmp_path, task, launcher=RESUME, n_trials=n_trials, **options)
        assert results(tmp_path).best_value == 0.5 and len(study.trials) == n_trials
    assert before.trials[1].intermediate_values and not study.trials[1].intermediate_values
    assert study.trials[3].intermediate_values


@needs_storage
def test_a_trial_that_the_study_has_and_the_records_lack_is_not_told_twice(tmp_path):
    options = {"launcher": RESUME, "storage": f"sqlite:///{tmp_path}/s.db"}
    search(tmp_path, returns_x, n_trials=2, **options)
    edit_records(tmp_path, lambda data: data.get("job") == 1 and data.update(status="running"))
    assert states(search(tmp_path, returns_x, n_trials=3, **options)) == ["COMPLETE"] * 3
    assert statuses(tmp_path) == ["done"] * 3


@needs_storage
def test_a_replaced_result_needs_a_new_study(tmp_path):
    storage = f"sqlite:///{tmp_path}/s.db"
    options = {"launcher": RESUME, "storage": storage, "n_trials": 2}
    search(tmp_path, returns_x, **options)
    old = read_sweep(tmp_path)[1]
    write_record(tmp_path, replace(old, id=f"{old.id}-rerun-1-1", replaces=[old.id], value=-1, plain_value="-1"))
    with pytest.raises(LauncherError, match="rerun --replace gives job 1 another value"):
        search(tmp_path, None, **options)
    search(tmp_path, None, study_name="new", **options)
    assert optuna.load_study(study_name="new", storage=storage).best_value == -1


@needs_storage
def test_a_resume_closes_a_stored_trial_whose_job_never_started(tmp_path):
    options = {"launcher": RESUME, "storage": f"sqlite:///{tmp_path}/s.db"}
    study = search(tmp_path, returns_x, n_trials=1, **options)
    attrs = {**study.trials[0].user_attrs, "job": 1}
    study.add_trial(optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING, user_attrs=attrs))
    assert states(search(tmp_path, returns_x, n_trials=2, **options)) == ["COMPLETE", "FAIL", "COMPLETE"]


def test_a_resume_composes_a_sample_of_the_finished_jobs_and_all_of_them_after_a_change(tmp_path):
    ran, composed = [], []

    def task(num, x):
        ran.append(num)
        return returns_x(num, x)

    space = [X, "+act=relu,gelu"]
    search(tmp_path, task, space, n_trials=20)
    search(tmp_path, task, space, RESUME, on_compose=composed.append, n_trials=21)
    assert len(composed) <= 4 and ran == list(range(21))
    search(tmp_path, lambda num, x: returns_x(num, x + 1), [*space, "+new=1"], RESUME, n_trials=21)
    assert results(tmp_path).best_value > 1 and len(read_sweep(tmp_path)) == 42


def logs_loss(num, x):
    yield 0, {"loss": x}


def crashes(num, x):
    yield from ()
    raise KeyError("lr")


@pytest.mark.parametrize(
    "task, metric, cause, runs_again",
    [
        (crashes, "loss", r"Job 0 .* failed: .*KeyError", True),
        (logs_loss, "los", r"metric=los \(it has: loss\)", False),
        (lambda num, x: iter([(0, {"los": x})]), "loss", r"metric=loss \(it has: los\)", True),
    ],
)
def test_a_search_that_cannot_give_a_result_stops_early_and_resumes_after_a_fix(
    tmp_path, task, metric, cause, runs_again
):
    broken = lambda num, x: (point for point in task(num, x))  # noqa: E731
    with pytest.raises(JobError, match=f"stopped early.*{cause}"):
        search(tmp_path, broken, n_trials=8, metric=metric)
    assert len(statuses(tmp_path)) == 5
    assert states(search(tmp_path, logs_loss, launcher=RESUME, n_trials=8, metric="loss")) == ["COMPLETE"] * 8
    starts = [sum(record.attempts for record in read_sweep(tmp_path) if record.job == job) for job in range(8)]
    assert starts == [1 + runs_again] * 5 + [1] * 3


def test_a_failure_value_does_not_keep_a_broken_search_going(tmp_path):
    with pytest.raises(JobError, match=r"stopped early.*Job 0 .* failed: .*KeyError"):
        search(tmp_path, crashes, launcher={"on_failure": "ignore", "failure_value": 9}, n_trials=8)
    assert len(statuses(tmp_path)) == 5


def test_quick_failures_do_not_stop_a_search_whose_first_good_trial_still_runs(tmp_path):
    def on_draw(trial, sweep):
        trial.number == 7 and sweep.cancel_job(0)

    def task(num, x):
        return iter([HANG]) if num == 0 else crashes(num, x) if num < 8 else returns_x(num, x)

    assert states(search(tmp_path, task, launcher={"n_jobs": 2}, on_draw=on_draw, n_trials=9))[-1] == "COMPLETE"


def test_a_trial_whose_best_value_leads_those_that_may_win_is_not_pruned(tmp_path):
    curves = [[3, 3, 3, 3], [0], [2, 9, 9, 9], [2.5, 9, 9, 9]]

    def task(num, x):
        yield from ((step, {"loss": loss}) for step, loss in enumerate(curves[num]))
        assert num != 1

    with contextlib.suppress(JobError):
        search(tmp_path, task, n_trials=4, metric="loss", objective="best", pruner=PRUNER)
    assert statuses(tmp_path) == ["done", "failed", "done", "pruned"] and results(tmp_path).best_jobs == [2]


def test_a_resumed_search_that_is_killed_leaves_no_outdated_winner(tmp_path):
    def task(num, x):
        yield from ()
        return -num

    search(tmp_path, task, n_trials=1)
    is_there = []

    def on_draw(trial, sweep):
        is_there.append((tmp_path / "optimization_results.yaml").exists())

    search(tmp_path, task, launcher={"n_jobs": 1, **RESUME}, on_draw=on_draw, n_trials=3)
    assert is_there == [True, False] and results(tmp_path).best_jobs == [2]


def test_a_trial_that_the_pruner_rejects_at_its_last_step_finishes(tmp_path):
    curves = [[0, 0], [0, 0, 0, 0], [0, 9], [0, 0, 0, 9], [0, 9, 0, 0], [0, 0, 9, 0]]

    def task(num, x):
        yield from ((step, {"loss": loss}) for step, loss in enumerate(curves[num]))

    study = search(tmp_path, task, n_trials=6, metric="loss", pruner=PRUNER)
    assert statuses(tmp_path) == ["done"] * 4 + ["pruned"] * 2
    assert [trial.last_step for trial in study.trials[4:]] == [2, 2]


@pytest.mark.parametrize(
    "values, text",
    [
        ({"pruner": "median"}, "named in hydra.sweeper.metric"),
        ({"sampler": "tpee"}, "hydra.sweeper.sampler=tpee is not valid. Use tpe"),
        ({"direction": "max"}, "direction=max is not valid"),
        ({"n_trials": 0}, "n_trials=0 is not valid"),
        ({"trials": 5}, "The closest is n_trials"),
        ({"sampler": {"seed": 1}}, "names no class"),
        ({"storage": "study.db"}, "such as sqlite:///study.db"),
        ({"objective": "best"}, "objective=best needs hydra.sweeper.metric"),
        ({"objective": "lowest"}, "Use auto or returned or last or best"),
        ({"params": {"y": "${nothing}"}}, "hydra.sweeper.params cannot be resolved"),
        ({"space": "+x=tag(log,interval(0,1))"}, "above 0 for log"),
    ],
)
def test_refusals(tmp_path, values, text):
    with pytest.raises(LauncherError) as refusal:
        search(tmp_path, returns_x, **values)
    assert text in str(refusal.value) and not read_sweep(tmp_path)
