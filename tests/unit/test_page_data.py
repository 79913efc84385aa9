"""What the report page is given: the timeline's figures, the axes' scales and the failures' reports."""

import json

import optuna
import pytest

from ddp_launcher.report.html.data import collect
from ddp_launcher.results.selection import sorted_by
from ddp_launcher.search import draws
from report.stored_sweep import START, job, write_sweep


def timeline(sweep_dir, jobs, is_live=False):
    write_sweep(sweep_dir, jobs)
    return collect(sweep_dir, is_live)["timeline"]


def lanes(timeline):
    return {lane["name"]: (sum(map(len, lane["tracks"])), round(lane["busy"], 2)) for lane in timeline["lanes"]}


def test_retries_count_as_busy(tmp_path):
    retried = [
        job((start, 3, "failed", gpu), (start + 3, 1, "done", gpu)) for start, gpu in [(0, "0"), (0, "1"), (4, "0")]
    ]
    found = timeline(tmp_path, [*retried, job((4, 3, "done", "1")), job((8, 2, "done", "0"))])
    assert lanes(found) == {"device 0": (5, 1), "device 1": (3, 0.7)} and found["busy"] == pytest.approx(0.85)
    assert [each["failure"] for each in found["attempts"]].count("it broke") == 3 and not found["isIncomplete"]


def test_shared_time_counts_once(tmp_path):
    jobs = [job((0, 4, "done", ["2", "10"])), job((2, 4, "done", ["2"])), job((8, 2, "done", ["10"]))]
    found = timeline(tmp_path, [*jobs, {"status": "waiting", "attempts": 0, "started_at": None, "seconds": None}])
    assert list(lanes(found).items()) == [("device 2", (2, 0.6)), ("device 10", (2, 0.6))]
    assert (found["busy"], found["busyUntilLastStart"], found["duration"]) == (0.6, 0.625, "10.0s")


def test_the_pause_before_a_resume_is_cut_out(tmp_path):
    resumed = job((0, 5, "running", "0"), (3605, 2, "done", "0", 3604))
    found = timeline(tmp_path, [resumed, job((0, 5, "done", "1"))])
    assert [(each["start"], each["status"]) for each in found["attempts"]] == [(0, "killed"), (0, "done"), (5, "done")]
    assert (found["busy"], found["seconds"], found["pauses"]) == (1, 7, [(5, "1h00m")])


def test_a_device_is_not_idle_before_its_allocation_begins(tmp_path):
    found = timeline(tmp_path, [job((0, 10, "done", "0")), job((8, 4, "done", "1", 7))])
    assert (found["busy"], found["seconds"], found["pauses"]) == (1, 12, [])


def test_a_superseded_job_has_held_its_device_too(tmp_path):
    jobs = [job((0, 1, "done", "0"), overrides=["x=0"]), job((1, 8, "done", "0"), overrides=["x=1"])]
    found = timeline(tmp_path, [*jobs, job((9, 1, "done", "0"), overrides=["x=2"], replaces=["1"])])
    assert found["busy"] == 1 and [each["row"] for each in found["attempts"]] == [0, None, 1]


def test_a_killed_attempt_ends_at_its_last_progress(tmp_path):
    (attempt,) = timeline(tmp_path, [job((0, None, "running", ""), progress_at=START + 6)])["attempts"]
    assert (attempt["status"], attempt["seconds"]) == ("killed", 6)


def test_a_silent_attempt_ran_until_its_launcher_was_killed(tmp_path):
    found = timeline(tmp_path, [job((1, None, "running", "0"), (90, 1, "done", "0", 89)), job((0, 6, "done", "1"))])
    assert [(each["status"], each["seconds"]) for each in found["attempts"]][1] == ("killed", 5)


def test_each_launcher_has_slots_of_its_own_only_while_it_runs_beside_another(tmp_path):
    beside = [job((0, 4, "done", ""), n_jobs=2), job((2, 4, "done", "", 1), n_jobs=1)]
    found = timeline(tmp_path, [*beside, job((50, 4, "done", "", 49), n_jobs=2)])
    assert lanes(found) == {"slot 0": (2, 1), "slot 1": (0, 0), "slot 2": (1, 1)} and found["busy"] == 0.6


def test_unused_slots_count_also_without_a_lane(tmp_path):
    found = timeline(tmp_path, [job((0, 4, "done", ""), n_jobs=100)])
    assert (len(found["lanes"]), found["moreUnused"], found["busy"]) == (17, 83, 0.01)


@pytest.mark.parametrize(
    "ordered",
    [[[5, 9], [25], [100, 1]], [[-2], [-1], [1e-5], [0.25], [0.5]], ["9", "10"], ["vit8", "vit16"], ["p0.25", "p0.5"]],
)
def test_numbers_within_a_cell_sort_by_their_size(ordered):
    assert [row["x"] for row in sorted_by([{"x": x} for x in reversed(ordered)], "x", False)] == ordered


def test_a_record_without_a_log_shows_its_last_attempt(tmp_path):
    found = timeline(tmp_path, [{"format": 1, "attempts": 3}])
    assert found["isIncomplete"] and [(each["number"], each["of"]) for each in found["attempts"]] == [(3, 3)]


def test_scales_of_a_custom_search_space(tmp_path):
    trials = []
    for is_deep in (False, True):
        trial = (study := optuna.create_study()).ask()
        trial.suggest_float("+lr", 0.1, 0.2, log=True), trial.suggest_categorical("net", [1, 2])
        if is_deep:
            trial.suggest_int("depth", 1, 1000)
        draw = draws.dumps({"trial": draws.describe(study.trials[0])})
        trials.append({"trial": {"search": "s", "space": [], "params": trial.params, "draw": draw}})
    write_sweep(tmp_path, trials)
    assert collect(tmp_path, False)["scales"] == [("lr", "log"), ("depth", "linear")]


def test_scales_of_another_sweeper(tmp_path):
    write_sweep(tmp_path, [{}])
    params = {"+lr": "tag(log, interval(0.1, 1))", "wd": "interval(0, 1)", "n": "range(3)", "act": "${acts}"}
    saved = {"hydra": {"sweeper": {"params": params}, "overrides": {"task": ["wd=0.1,0.2", "x=1", "not valid"]}}}
    (tmp_path / "multirun.yaml").write_text(json.dumps(saved))
    assert collect(tmp_path, False)["scales"] == [("lr", "log"), ("n", "linear")]


def test_reports_lose_no_frame_and_each_retry_has_its_own(tmp_path):
    def report(line, message):
        frame = f'    File "train.py", line {line}, in main\n      load()\n'
        return f"Job 0 failed: it broke\n  Traceback:\n{frame}  Error: {message}\n  \n  During that:\n{frame}  End\n"

    write_sweep(tmp_path, [job(*[(start, 1, "failed", "") for start in range(3)])])
    (tmp_path / "0/console").mkdir(parents=True)
    (tmp_path / "0/failure.txt").write_text(report(3, "x" * 90_000))
    earlier = [report(0, "of an earlier sweep"), report(1, "a"), report(2, "b")]
    (tmp_path / "0/console/earlier_failures.txt").write_text("".join(f"{each}\n" for each in earlier))
    problems = collect(tmp_path, False)["problems"]
    last, *retries = ("".join(problems["pieces"][at] for at in entry["report"]) for entry in problems["entries"])
    assert last.count("line 3, in main\n      load()\n") == 2 and last.endswith("End\n") and len(last) < 21_000
    assert retries == [earlier[2], earlier[1]]


@pytest.mark.parametrize(
    "key, value, is_hidden",
    [
        *((key, "hunter22", True) for key in ("api_key", "wandb.key", "hf_token", "db.password", "client_secret")),
        ("db", "postgres://me:hunter22@host/db", True),
        ("url", "https://host/data?token=hunter22", True),
        *((key, "hunter22", False) for key in ("max_tokens", "eos_token", "monitor_key", "tokenizer", "author")),
    ],
)
@pytest.mark.parametrize("is_override", [False, True])
def test_keys_and_passwords_stay_out_of_the_page(tmp_path, key, value, is_hidden, is_override):
    given = {"overrides": [f"+{key}='{value}'"]} if is_override else {"config": {key: value}}
    write_sweep(tmp_path, [{**given, "status": "failed", "failure": f"{value} is refused"}, {}])
    page = json.dumps(collect(tmp_path, False), default=str)
    assert ("hunter22" not in page) == ("(hidden 1)" in page) == is_hidden


def test_a_secret_from_a_variable_stays_out_of_the_page(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter22")
    write_sweep(tmp_path, [{"config": {"hub": "${oc.env:HF_TOKEN}"}, "status": "failed", "failure": "no hunter22"}])
    page = json.dumps(collect(tmp_path, False), default=str)
    assert "hunter22" not in page and "no (hidden 1)" in page
