"""The table of a sweep's jobs and the rows under it, from stored records."""

import math
import re

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.results.queries import load_results
from report.stored_sweep import table_of, write_sweep


def jobs_in(table):
    return [int(job) for job in re.findall(r"^[* ]*(\d+)  ", table, re.MULTILINE)]


def best_in(sweep_dir):
    return [row["job"] for row in load_results({sweep_dir: False}) if row["best"]]


def test_overrides_that_differ_returned_values_and_metrics_have_columns(tmp_path):
    done = {"overrides": ["lr=0.25", "net=mlp"], "value": {"test": {"accuracy": 0.75}}, "metrics": {"loss": 0.5}}
    failed = {"overrides": ["lr=2", "net=mlp"], "status": "failed", "failure": "too high", "seconds": 75}
    write_sweep(tmp_path, [done, failed])
    head, _, *lines = (" ".join(line.split()) for line in table_of(tmp_path).splitlines())
    assert head == "job lr status time test.accuracy loss"
    assert lines == [
        "0 0.25 done 1.0s 0.75 0.5",
        "1 2 failed 1m15s too high",
        "2 jobs: 1 done, 1 failed",
        "In all jobs: net=mlp",
        "Failed: job 1. See failure.txt in each job's folder.",
    ]


def test_a_table_that_lacks_room_keeps_the_keys_the_objective_and_the_scores(tmp_path):
    speeds = [f"{part}_{name}" for part in ("train", "eval", "test") for name in ("runtime", "samples_per_second")]
    names = ["epoch", *speeds, *(f"layer_{n}_norm" for n in range(20)), "eval_loss", "eval_f1", "test_loss", "test_f1"]
    metrics = [{name: job + 1 / (3 + at) for at, name in enumerate(names)} for job in range(3)]
    jobs = [{"overrides": [f"lr={job}"], "metrics": each} for job, each in enumerate(metrics)]
    write_sweep(tmp_path, jobs, ["minimize"], ["eval_loss"])
    table = table_of(tmp_path)
    head = table.partition("─")[0].split()
    assert {"lr", "eval_loss", "eval_f1", "test_loss", "test_f1"} <= set(head) and "No room for layer_" in table
    assert not {"epoch", *speeds} & set(head)


def test_no_column_repeats_another_but_an_edit_of_the_config_has_one(tmp_path):
    def job(name, score, **more):
        config = {"optimizer": {"_target_": name.upper()}, "decay": more.get("run", 1)}
        metrics = {"acc": score, "acc_epoch": score, "top5": 1, "top9": 1}
        return {
            "overrides": [f"optimizer={name}", f"+x={score}"],
            "config": config,
            "value": score,
            "metrics": metrics,
            **more,
        }

    write_sweep(tmp_path, [job("sgd", 0.1), job("adam", 0.2), job("adam", 0.3, run=2)])
    head = table_of(tmp_path).splitlines()[0].split()
    assert head == ["job", "optimizer", "x", "decay", "run", "status", "time", "acc", "top5", "top9"]


@pytest.mark.parametrize("is_live, statuses", [(True, ["running", "waiting"]), (False, ["killed", "not run"])])
def test_unfinished_jobs_show_whether_their_sweep_lives(tmp_path, is_live, statuses):
    write_sweep(tmp_path, [{"status": "running", "curves": {"loss": [9, 0.5]}}, {"status": "waiting", "attempts": 0}])
    rows = load_results({tmp_path: is_live})
    assert [row["status"] for row in rows] == statuses and [row["loss"] for row in rows] == [0.5, None]
    assert f"2 jobs: 1 {statuses[0]}, 1 {statuses[1]}\n" in table_of(tmp_path, is_live=is_live)


@pytest.mark.parametrize("direction, order", [("maximize", range(99, 70, -1)), ("minimize", range(1, 30))])
def test_a_long_table_shows_the_best_jobs_and_the_failed(tmp_path, direction, order):
    jobs = [{"overrides": [f"x={job}", "y=1"], "value": job / 100} for job in range(100)]
    jobs[0] = {"overrides": ["x=0", "y=1"], "plain_value": "NaN"}
    jobs[50] = {"overrides": ["x=50", "y=1"], "status": "failed", "failure": "rank 0 raised KeyError"}
    write_sweep(tmp_path, jobs, [direction])
    table, best = table_of(tmp_path), order[0]
    goal = "highest" if direction == "maximize" else "lowest"
    assert jobs_in(table) == [*order, 50]
    assert re.findall(r"^ *\* (\d+)", table, re.MULTILINE) == [str(best)]
    assert (
        f"among the 98 jobs that ran to their end: job {best}, with the {goal} value, {best / 100}: x={best}\n" in table
    )
    assert "\n70 more" in table and "Not ranked: job 0. For job 0, its objective is NaN." in table
    assert jobs_in(table_of(tmp_path, every_job=True)) == list(range(100))


def test_pruned_jobs_are_ranked_after_the_rest_and_are_never_best(tmp_path):
    jobs = [{"status": "pruned", "metrics": {"accuracy": job}} for job in range(40)]
    write_sweep(tmp_path, [*jobs, {"value": {"accuracy": -1}}], ["maximize"], ["accuracy"])
    assert jobs_in(table_of(tmp_path)) == list(range(40, 10, -1))
    assert best_in(tmp_path) == [40]


@pytest.mark.parametrize(
    "values, front",
    [([[1, 1], [2, 3], [2, 2], [3, 3], [1, 1]], [0, 1, 4]), ([[1, 5, 5], [2, 1, 1], [3, 4, 6], [3, 6, 9]], [0, 1, 3])],
)
def test_several_objectives_mark_the_pareto_front(tmp_path, values, front):
    directions = ["minimize", "maximize", "minimize"][: len(values[0])]
    write_sweep(tmp_path, [{"value": value} for value in values], directions)
    assert best_in(tmp_path) == front
    assert re.search(rf"front among .* \(lowest value.0, highest value.1.*\): 0-1, {front[2]}\n", table_of(tmp_path))


@pytest.mark.parametrize("search, shown, best", [("new", [0], (0, 2)), ("old", [0, 1], (1, 1))])
def test_an_earlier_runs_trial_is_best_only_if_its_search_was_continued(tmp_path, search, shown, best):
    earlier = [{"value": value, "trial": {"search": "old"}} for value in (1, 2)]
    write_sweep(tmp_path, [*earlier, {"job": 0, "run": 2, "value": 3, "trial": {"search": search}}], ["minimize"])
    current = table_of(tmp_path)
    assert jobs_in(current) == shown and f" end: job {best[0]}," in current
    assert [(row["job"], row["run"]) for row in load_results({tmp_path: False}) if row["best"]] == [best]
    table = table_of(tmp_path, every_job=True)
    assert table.split()[:4] == ["job", "superseded", "run", "folder"] and "Not ranked" not in table


def test_sorting_puts_numbers_before_text_and_nan_last_in_both_directions(tmp_path):
    values = ["10", "NaN", "9", '"text"', "null", "-Infinity"]
    write_sweep(tmp_path, [{"overrides": [f"x={-job}"], "plain_value": value} for job, value in enumerate(values)])
    assert jobs_in(table_of(tmp_path, sort="value")) == [5, 2, 0, 3, 1, 4]
    assert jobs_in(table_of(tmp_path, sort="value", descending=True)) == [0, 2, 5, 3, 1, 4]
    assert jobs_in(table_of(tmp_path, sort="x")) == [5, 4, 3, 2, 1, 0]
    assert load_results({tmp_path: False})[5]["value"] == -math.inf
    with pytest.raises(LauncherError, match="no job has that\\. The columns are: job, status, best, x, value,"):
        table_of(tmp_path, sort="y")


def test_a_logged_step_comes_last_and_repeats_and_memory_leave_without_a_note(tmp_path):
    metrics = {"step_": 60, **{f"metric_{n:02}": n for n in range(15)}, "metric_00_epoch": 0, "kappa": 1}
    write_sweep(tmp_path, [{"metrics": metrics, "peak_memory_mb": 300}])
    table = table_of(tmp_path)
    assert table.splitlines()[0].split()[-2:] == ["kappa", "step_"] and "No room" not in table


def test_the_command_that_accepts_a_lightning_checkpoint_is_readable(tmp_path):
    write_sweep(tmp_path, [{"status": "suspect", "suspect_files": {"/runs/epoch=1.ckpt": "has loaded it"}}])
    assert """ "hydra.launcher.shared_files=['/runs/epoch=1.ckpt']"\n""" in table_of(tmp_path)


def test_a_key_that_is_unknown_for_lack_of_a_saved_config_says_so(tmp_path):
    write_sweep(tmp_path, [{}], output_subdir=None)
    with pytest.raises(LauncherError, match="output_subdir=null saves none"):
        table_of(tmp_path, sort="method")


def test_a_table_too_wide_keeps_the_objective_and_names_the_columns_that_it_leaves_out(tmp_path):
    write_sweep(tmp_path, [{"metrics": {f"metric_{n}": n for n in range(50)}}], ["minimize"], ["metric_49"])
    table = table_of(tmp_path)
    head, rule, *_ = table.splitlines()
    first_left_out = int(re.search(r"No room for metric_(\d+), .*--csv", table)[1])
    assert head.split()[3:] == [f"metric_{n}" for n in (49, *range(first_left_out))]
    assert len(rule) <= 200


@pytest.mark.parametrize(
    "condition, jobs",
    [("job=0,2", [0, 2]), ("opt=adam,sgd", [0, 2, 3]), ("opt='adam,sgd'", [3]), ("folder=1,3", [1, 3])],
)
def test_where_takes_any_of_several_values(tmp_path, condition, jobs):
    write_sweep(tmp_path, [{"overrides": [f"opt={name}"]} for name in ("adam", "adamw", "sgd", "'adam,sgd'")])
    assert jobs_in(table_of(tmp_path, where=[condition])) == jobs
