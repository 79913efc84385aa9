"""The search, on a real `Sweep` whose node runs no process."""

import dataclasses
import functools
import itertools
import threading
import time

import optuna
import pytest
from omegaconf import OmegaConf

from ddp_launcher.errors import JobError, LauncherError
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.search.search import Search
from ddp_launcher.search.settings import read_search_settings
from ddp_launcher.search.space import SearchSpace
from ddp_launcher.settings.configs import DDPOptunaSweeperConf
from ddp_launcher.store.records import read_sweep
from ddp_launcher.store.sweep_folder import SweepFolder
from fake_sweep import HANG, fake_sweep, make_job

X = "+x=interval(0,1)"
PRUNER = {"_target_": "optuna.pruners.ThresholdPruner", "upper": 5}


def read_settings(**values):
    sweeper = {**dataclasses.asdict(DDPOptunaSweeperConf()), "sampler": "random", **values}
    del sweeper["defaults"]
    return read_search_settings(OmegaConf.create({"hydra": {"sweeper": sweeper}}))


def search(sweep_dir, task, space=X, launcher=None, on_draw=None, **values):
    """`task` also gets the job's number. Returns the study."""
    studies = []

    def note_draw(trial):
        studies.append(trial.study)
        on_draw and on_draw(trial, sweep)

    def numbered(config, folder):
        return task(int(folder.rpartition("/")[2]), float(config["x"]))

    with fake_sweep(sweep_dir, numbered, **(launcher or {})) as sweep:
        running = Search(
            sweep, read_settings(**values), SearchSpace([space]), functools.partial(make_job, sweep_dir), note_draw
        )
        running.run()
        running.save_results()
        running.raise_if_failed()
    return studies[0]


def returns_x(num, x):
    yield from ()
    return x


def states(study):
    return [trial.state.name for trial in study.trials]


def statuses(sweep_dir):
    return [record.status for record in read_sweep(sweep_dir)]


def results(sweep_dir):
    return OmegaConf.load(sweep_dir / "optimization_results.yaml")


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


def test_the_pruner_answers_while_another_job_waits_for_the_disk(tmp_path):
    disk_answers = threading.Event()

    class SlowFolder(SweepFolder):
        def save(self, name, record, pickled_value=None):
            assert record.job != 0 or disk_answers.wait(60)
            super().save(name, record, pickled_value)

    def task(num, x):
        yield 0, {"loss": 1}
        disk_answers.set()

    search(tmp_path, task, launcher={"n_jobs": 2, "folder_kind": SlowFolder}, n_trials=2, metric="loss", pruner=PRUNER)
    assert statuses(tmp_path) == ["done", "done"]


def test_trials_without_a_usable_objective_fail_with_the_reason(tmp_path, caplog):
    def task(num, x):
        yield 0, {"loss": 100}
        yield 1, {"loss": x}
        assert num != 1
        return [{"size": 0}, None, {"size": float("nan")}, None, {"size": 10**400}, {"size": -5}][num]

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


def test_a_search_without_a_result_fails_and_leaves_no_stale_winner(tmp_path):
    search(tmp_path, returns_x, n_trials=1)
    before = (tmp_path / "optimization_results.yaml").read_text()
    with pytest.raises(JobError, match="No trial of the search has given a result"):
        search(tmp_path, lambda num, x: returns_x(num, None), n_trials=2)
    assert [path.read_text() for path in tmp_path.glob("**/*optimization_results.yaml")] == [before]
    assert not (tmp_path / "optimization_results.yaml").exists()


@pytest.mark.parametrize("looks", range(2, 8))
def test_the_search_ends_at_whichever_look_its_deadline_passes(tmp_path, monkeypatch, looks):
    class Clock:
        monotonic = itertools.chain([time.monotonic()] * looks, itertools.repeat(float("inf"))).__next__

    monkeypatch.setattr("ddp_launcher.search.search.time", Clock)
    study = search(tmp_path, returns_x, n_trials=100, timeout_s=1000)
    assert set(states(study)) == {"COMPLETE"} and len(study.trials) < looks


@pytest.mark.parametrize("has_storage", [False, True])
def test_resume_rebuilds_the_study_and_runs_only_the_interrupted_trial_again(tmp_path, has_storage):
    if has_storage and optuna.__version__ < "3":
        pytest.skip("this Optuna does not work with today's SQLAlchemy")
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


@pytest.mark.parametrize(
    "values, text",
    [
        ({"pruner": "median"}, "named in hydra.sweeper.metric"),
        ({"sampler": "tpee"}, "hydra.sweeper.sampler=tpee is not valid. Use tpe"),
        ({"direction": "max"}, "direction=max is not valid"),
        ({"n_trials": 0}, "n_trials=0 is not valid"),
        ({"n_trials": None}, "n_trials=None is not valid"),
        ({"trials": 5}, "The closest is n_trials"),
        ({"sampler": {"seed": 1}}, "names no class"),
        ({"storage": "study.db"}, "such as sqlite:///study.db"),
        ({"space": "+x=tag(log,interval(0,1))"}, "above 0 for log"),
    ],
)
def test_refusals(tmp_path, values, text):
    with pytest.raises(LauncherError) as refusal:
        search(tmp_path, returns_x, **values)
    assert text in str(refusal.value) and not read_sweep(tmp_path)
