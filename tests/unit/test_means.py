"""Tables of means, config columns, `--where` and the order for `clean`, from stored records."""

import argparse
import csv
import io
import itertools
import json
import math
from pathlib import Path

import pytest

from ddp_launcher import load_results
from ddp_launcher.clean.jobs import choose_jobs_to_keep
from ddp_launcher.cli import status as command
from ddp_launcher.errors import LauncherError
from ddp_launcher.report.html.data import collect
from ddp_launcher.report.table import render_table
from ddp_launcher.results.queries import matching_records
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.store.records import read_sweep
from report.stored_sweep import write_sweep


@pytest.fixture
def status(capfd):
    def run(*options):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.execute(parser.parse_args(list(map(str, options))))
        output = capfd.readouterr().out
        return list(csv.DictReader(io.StringIO(output))) if "--csv" in options else output

    return run


def repeats(lr, values, first_seed=0, **fields):
    """A value that is text is the job's status."""
    return [
        {"overrides": [f"lr={lr}", f"+seed={seed}"], "config": {"lr": lr, "seed": seed}, **fields}
        | ({"status": value} if isinstance(value, str) else {"plain_value": json.dumps(value)})
        for seed, value in enumerate(values, first_seed)
    ]


def trial(first_job, count, **more):
    return {"trial": {"search": "s", "first_job": first_job, "repeats": count, **more}}


def means(sweep_dir, *columns, over="seed", **options):
    return [tuple(row[name] for name in columns) for row in load_results(sweep_dir, mean_over=over, **options)]


def order(sweep_dir, count, sort=None, descending=False):
    """The jobs that `clean` keeps in addition, as `--keep` goes up to `count`."""
    sweep = SweepJobs.read(sweep_dir, is_live=False)
    kept = [{each.job for each in choose_jobs_to_keep(sweep, keep, sort, descending).best} for keep in range(count + 1)]
    return [sorted(more - fewer) for fewer, more in itertools.pairwise(kept)]


def test_a_row_of_means(tmp_path, status):
    write_sweep(tmp_path, repeats(1, [1, 2, 3], metrics={"loss": 4}) + repeats(2, [7]))
    first, second = load_results(tmp_path, mean_over="seed")
    assert first == {
        **{"lr": 1, "status": "done", "best": False, "n": 3, "value": 2, "value.std": pytest.approx(1)},
        **{"loss": 4, "loss.std": 0, "seconds": 1, "seconds.std": 0, "jobs": [0, 1, 2]},
    }
    assert (second["n"], second["value"], second["value.std"], second["loss"]) == (1, 7, None, None)
    assert list(status(tmp_path, "--mean-over", "seed", "--csv")[0]) == list(first)
    assert means(tmp_path, "n", over=["seed", "lr"]) == [(4,)]


@pytest.mark.parametrize("odd", ["failed", "pruned", "cancelled", "waiting", math.nan, None])
def test_a_repeat_without_a_result_is_shown_and_never_favours_its_config(tmp_path, status, odd):
    jobs = repeats(1, [0.1, 0.1, odd]) + repeats(2, [2, 3, 4]) + repeats(3, [5, 6, 7.1])
    if odd in ("waiting", "cancelled"):
        jobs[2] |= {"attempts": 0, "config": None}
    write_sweep(tmp_path, [job | {"code": "abc" if job["config"] else None} for job in jobs], ["minimize"])
    assert means(tmp_path, "lr", "best") == [(2, True), (3, False), (1, False)]
    n, shown, mean = means(tmp_path, "n", "status", "value")[-1]
    if isinstance(odd, str):
        assert (n, shown, mean) == (2, f"2 done, 1 {odd.replace('waiting', 'not run')}", 0.1)
    else:
        assert n == 3 and math.isnan(mean)
    rows = status(tmp_path, "--mean-over", "seed", "--sort", "value", "--csv")
    assert [row["lr"] for row in rows] == ["2", "3", "1"]
    table = status(tmp_path, "--mean-over", "seed")
    assert "Among the 2 configs (of 3) with a result from every repeat, lr=2 has the lowest mean value, 3," in table
    assert "lr=2 has the lowest" in status(tmp_path, "--mean-over", "seed", "--where", "status=done")


def test_the_verdict_names_configs_that_have_different_keys(tmp_path, status):
    with_momentum = [{**job, "overrides": [*job["overrides"], "+momentum=0.9"]} for job in repeats(0.1, [1, 1.1])]
    write_sweep(tmp_path, [*with_momentum, *repeats(0.2, [2, 2.2])], directions=["minimize"])
    assert "lr=0.1 momentum=0.9" in status(tmp_path, "--mean-over", "seed").splitlines()[-1]


def test_a_trial_that_lacks_a_repeat_does_not_win(tmp_path):
    write_sweep(tmp_path, repeats(1, [5, 6], **trial(0, 2)) + repeats(2, [1], **trial(2, 2)), ["minimize"])
    assert means(tmp_path, "status", "best") == [("done", True), ("1 done, 1 missing", False)]


def test_an_edited_config_file_gives_a_column_and_rows_of_its_own(tmp_path, status):
    def job(seed, run, lr):
        config = {"seed": seed, "optimizer": {"lr": lr, "betas": [1, 2]}, "path": Path("/a/b"), "name": "s${seed}"}
        return {"overrides": [f"seed={seed}"], "run": run, "config": config, "value": lr}

    write_sweep(tmp_path, [job(0, 1, 0.1), job(1, 1, 0.1), job(1, 2, 1e-5), job(2, 2, 1e-5)])
    rows = load_results(tmp_path)
    assert [(row["job"], row["optimizer.lr"]) for row in rows] == [(0, 0.1), (2, 1e-5), (3, 1e-5)]
    assert not {"path", "name", "optimizer.betas"} & rows[0].keys()
    assert means(tmp_path, "optimizer.lr", "n") == [(0.1, 1), (1e-5, 2)]
    assert [row["superseded"] for row in load_results(tmp_path, all=True)] == [False, False, False, True]
    assert means(tmp_path, "jobs", "superseded", all=True) == [([0], False), ([2, 3], False), ([1], True)]
    assert status(tmp_path).split()[:3] == ["job", "seed", "optimizer.lr"]
    assert "1 more that later runs have superseded: hydra-ddp status --all " in status(tmp_path)
    assert len(json.loads(status(tmp_path, "--json"))["jobs"]) == 3
    assert status(tmp_path, "--csv", "--where", "path=/a/b", "--columns", "name")[0] == {"name": "s${seed}"}
    assert "optimizer.lr=1e-05 has the lowest" in status(tmp_path, "--mean-over", "seed", "--sort", "value")


@pytest.mark.parametrize(
    "first, second",
    [
        ({"code": "a"}, {"code": "b"}),
        ({"world_size": 1}, {"world_size": 2}),
        ({"variables": "a"}, {"variables": "b"}),
        ({"config": None}, {"config": None, "run": 2}),
    ],
)
def test_means_do_not_mix_jobs_that_differ_outside_their_saved_config(tmp_path, first, second):
    write_sweep(tmp_path, repeats(1, [1, 2], **first) + repeats(1, [3, 4], 2, **second))
    assert means(tmp_path, "value") == [(1.5,), (3.5,)]


def test_a_default_equals_an_override_with_its_value_and_a_seed_counts_once(tmp_path):
    jobs = repeats(1, [1, 2]) + repeats(1, [3], 2, overrides=["seed=2"], run=2) + repeats(1, [1])
    write_sweep(tmp_path, jobs)
    assert means(tmp_path, "lr", "jobs") == [(1, [0, 1, 2]), (1, [3])]


def test_a_mean_over_a_config_group_covers_the_values_that_it_sets(tmp_path):
    jobs = [
        {"overrides": [f"fold={fold}", f"n={n}"], "config": {"path": fold, "n": n}, "value": n}
        for n in (7, 8)
        for fold in "ab"
    ]
    write_sweep(tmp_path, jobs)
    assert means(tmp_path, "override.n", "n", over="fold") == [(7, 2), (8, 2)]


def test_without_a_direction_there_is_no_verdict_until_sort_gives_one(tmp_path, status):
    write_sweep(tmp_path, repeats(1, [1, 2, 3]) + repeats(2, [5, 6, 7.1]), mean_over=["seed"])
    table = status(tmp_path)
    assert table == render_table(read_sweep(tmp_path), tmp_path, is_live=False)
    assert table.endswith(status(tmp_path, "--mean-over", "seed")) and "*" not in table
    assert table.splitlines()[-1].endswith(f"is better: hydra-ddp status {tmp_path} --mean-over seed --sort RESULT")
    assert "lead" not in table
    chosen = status(tmp_path, "--mean-over", "seed", "--sort", "value", "--descending")
    assert chosen.splitlines()[-1].startswith("Among the 2 configs, lr=2 has the highest")
    assert order(tmp_path, 2, sort="value", descending=True) == [[3, 4, 5], [0, 1, 2]]
    with pytest.raises(LauncherError, match=r"has no direction.*Its results are: value, seconds"):
        order(tmp_path, 1)


def test_several_objectives_get_a_front_and_a_verdict_each(tmp_path, status):
    jobs = repeats(1, [[1, 1], [2, 2]]) + repeats(2, [[3, 3], [4, 5]]) + repeats(3, [[5, 0], [6, 1]])
    write_sweep(tmp_path, jobs, ["minimize", "maximize"])
    front, first, second = status(tmp_path, "--mean-over", "seed").splitlines()[-3:]
    assert front == "* Pareto front of the means: jobs 0-1; 2-3"
    assert "lr=1 has the lowest mean value.0" in first and "lr=2 has the highest mean value.1" in second


def test_after_a_final_round_only_its_runs_count(tmp_path, status):
    jobs = [repeats(lr, [value], **trial(job, 1))[0] for job, (lr, value) in enumerate([(1, 0.0), (2, 0.5), (3, 9)])]
    jobs += repeats(1, [5, 6, 7], 100, **trial(3, 3, finalist=0, finalists=[0, 1])) + repeats(
        2, [1, 2, 3.3], 100, **trial(6, 3, finalist=1, finalists=[0, 1])
    )
    write_sweep(tmp_path, jobs, ["minimize"])
    assert [row["job"] for row in load_results(tmp_path) if row["best"]] == [6, 7, 8]
    assert means(tmp_path, "jobs", "best") == [([6, 7, 8], True), ([3, 4, 5], False)]
    assert [best for (best,) in means(tmp_path, "best", all=True)] == [True, False, False, False, False]
    table, page = status(tmp_path), collect(tmp_path, False)
    title = "Best among the 2 finalists that ran to their end: jobs 6-8, with the lowest mean value"
    assert f"* {title}, 2.1: lr=2\n" in table and page["answer"]["title"] == title
    assert table.splitlines()[-1].startswith(
        "Among the 2 finalists, lr=2 has the lowest mean value, 2.1 (95% interval "
    )
    assert page["answer"]["verdicts"] == table.splitlines()[-1:]
    assert order(tmp_path, 5) == [[6, 7, 8], [3, 4, 5], [0], [1], [2]]


def test_the_objective_has_a_column_if_it_is_not_the_metrics_last_value(tmp_path, status):
    jobs = [{"curves": {"loss": curve}} for curve in ([5, 3], [1, 4], [1, 9])]
    write_sweep(tmp_path, jobs, ["minimize"], ["loss"], objective="best")
    assert [(row["objective"], row["best"]) for row in load_results(tmp_path)] == [(3, False), (1, True), (1, False)]
    assert "job 1, with the lowest loss, 1 (tied with job 2)" in status(tmp_path)


@pytest.mark.parametrize(
    "conditions, jobs",
    [
        (["x=1"], [0, 1]),
        (["+x='1'"], [2]),
        (["x=true"], [3]),
        (["x=adam"], [4]),
        (["x=1e1"], [6]),
        (["x=[1,a]"], [7]),
        (["x=1", "job=1"], [1]),
        (["code=0e12"], [0]),
        (["status=failed"], []),
    ],
)
def test_where_matches_exactly_and_by_type(tmp_path, conditions, jobs):
    values = ["1", "1.0", "'1'", "true", "adam", "adamw", "10", "[1,a]"]
    write_sweep(tmp_path, [{"overrides": [f"x={x}"], "code": f"0e1{job + 2}"} for job, x in enumerate(values)])
    assert [record.job for record in matching_records(SweepJobs.read(tmp_path, is_live=False), conditions)] == jobs


def test_where_without_a_match_lists_the_values(tmp_path, status):
    write_sweep(tmp_path, repeats(1, [1, 2]))
    assert "0 jobs\n2 more do not match seed=9.\nIn all jobs: lr=1\nseed has: 0, 1\n" in status(
        tmp_path, "--where", "seed=9"
    )


def test_jobs_of_other_code_are_marked(tmp_path, status):
    write_sweep(tmp_path, repeats(1, [1, 2], code="old") + repeats(1, [3], 2, code="new", run=2))
    table = status(tmp_path)
    assert table.count("old !") == 2 and "new !" not in table
    assert f"later jobs: 0-1. To redo them: hydra-ddp rerun {tmp_path} --where code=old --replace" in table
    assert "--mean-over seed,code" in status(tmp_path, "--mean-over", "seed")
    assert [row["n"] for row in status(tmp_path, "--mean-over", "seed,code", "--csv")] == ["3"]


def test_several_folders_give_one_table(tmp_path, status):
    write_sweep(first := tmp_path / "a", repeats(1, [1, 2]), ["minimize"])
    write_sweep(second := tmp_path / "b", repeats(1, [3], 2) + repeats(2, [0, 1]), ["minimize"])
    rows = status(first, second, first, "--csv", "--columns", "sweep,job")
    assert [(Path(row["sweep"]).name, row["job"]) for row in rows] == [
        ("a", "0"),
        ("a", "1"),
        *(("b", j) for j in "012"),
    ]
    assert f"{second}: * Best among the 3 jobs" in status(first, second)
    assert [row["sweep"] for row in load_results([first, second])] == [str(first)] * 2 + [str(second)] * 3
    assert load_results(first, second, first) == load_results([first, second])


def test_grids_in_several_folders_add_up(tmp_path):
    write_sweep(first := tmp_path / "a", repeats(1, [1, 2]))
    write_sweep(second := tmp_path / "b", repeats(1, [3], 2) + repeats(2, [0, 1]))
    assert means([first, second], "lr", "n") == [(1, 3), (2, 2)]


def test_searches_in_several_folders_each_have_their_winner_and_verdict(tmp_path, status):
    write_sweep(easy := tmp_path / "easy", repeats(1, [1, 1.1, 1.2]) + repeats(2, [1.1, 1, 1.3]), ["minimize"])
    write_sweep(hard := tmp_path / "hard", repeats(3, [9, 9.1, 9.3]) + repeats(4, [9.1, 9, 9.2]), ["minimize"])
    assert means([easy, hard], "lr", "best") == [(1, True), (2, False), (4, True), (3, False)]
    output = " ".join(status(easy, hard, "--mean-over", "seed").split())
    assert f"{easy}: Among the 2 configs, lr=1" in output and f"{hard}: Among the 2 configs, lr=4" in output
    assert "is real" not in output


def test_folders_that_ran_the_same_seeds_stay_apart(tmp_path, status):
    write_sweep(first := tmp_path / "a", repeats(1, [1, 2], 1))
    write_sweep(second := tmp_path / "b", repeats(1, [3, 4, 5]))
    rows = status(first, second, "--mean-over", "seed", "--csv")
    assert [(row["sweep"], row["value"]) for row in rows] == [(str(first), "1.5"), (str(second), "4.0")]


def test_clean_counts_no_pruned_or_failed_job_among_the_best(tmp_path):
    jobs = [
        {"status": "failed"},
        {"status": "pruned", "metrics": {"a": 0}},
        {"metrics": {"a": 2}},
        {"metrics": {"a": 1}},
    ]
    write_sweep(tmp_path, jobs, ["minimize"], ["a"])
    assert order(tmp_path, 2) == order(tmp_path, 2, sort="a") == [[3], [2]]
    with pytest.raises(LauncherError, match="only 2 in"):
        order(tmp_path, 3)


@pytest.mark.parametrize(
    "options, message",
    [
        (["--mean-over", "sed"], "--mean-over sed: no job has that. Did you mean seed?"),
        (["--mean-over", "value"], "The columns are: lr, seed"),
        (["--where", "lr"], "--where lr: write KEY=VALUE"),
        (["--where", "rl=1"], "--where rl: no job has that"),
        (["--columns", "lr,valu"], "Did you mean value?"),
        (["--mean-over", "seed", "--columns", "nothing"], "lr, status, best, n, value, value.std"),
        (["--mean-over", "seed", "--json"], "use --csv"),
        (["/"], "/ holds no sweep"),
    ],
)
def test_bad_input_is_named_with_what_would_work(tmp_path, status, options, message):
    write_sweep(tmp_path, repeats(1, [1, 2]))
    with pytest.raises(LauncherError) as error:
        status(tmp_path, *options)
    assert message in str(error.value)


@pytest.mark.parametrize("jobs", [[], repeats(1, ["waiting"], attempts=0, config=None), repeats(1, ["failed"])])
def test_a_sweep_without_results_has_no_leader(tmp_path, status, jobs):
    write_sweep(tmp_path, jobs, mean_over=["seed"])
    assert status(tmp_path).endswith("so no config leads.\n")
