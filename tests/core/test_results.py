"""The final table, `hydra-ddp status` and `load_results`."""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
from fractions import Fraction
from pathlib import Path

import pytest

from ddp_launcher import load_results
from ddp_launcher.errors import LauncherError
from harness import HYDRA_DDP
from report.stored_sweep import write_sweep

FORMAT_1 = Path(__file__).parent / "format_1"


def jobs_in(table):
    return [int(job) for job in re.findall(r"^[* ]*(\d+)  ", table, re.MULTILINE)]


def best_in(sweep_dir):
    return [row["job"] for row in load_results(sweep_dir) if row["best"]]


def read_csv(app, *options):
    """From bytes, so that line ends within a cell stay as they are."""
    output = subprocess.check_output([*HYDRA_DDP, "status", app.sweep_dir, "--csv", *options])
    return list(csv.DictReader(io.StringIO(output.decode(), newline="")))


def test_swept_returned_and_logged_values_have_columns(app):
    app.write(
        """
        log_metrics({"loss": 9})
        log_metrics({"loss": cfg.lr * 2})
        assert cfg.lr < 1, "too high"
        return {"test": {"accuracy": 1 - cfg.lr}}
        """,
        top="from ddp_launcher import log_metrics",
    )
    output = app.run("+lr=0.25,2", "+model=mlp", code=1)
    table = app.status()
    assert table in output
    head, _, done, failed = (line.split() for line in table.splitlines()[:4])
    assert head == ["job", "lr", "status", "time", "test.accuracy", "loss"]
    assert done[:3] + done[4:] == ["0", "0.25", "done", "0.75", "0.5"]
    assert failed[:3] + failed[4:5] == ["1", "2", "failed", "4"] and "too high" in " ".join(failed)
    assert "In all jobs: +model=mlp" in table and "*" not in table

    first, second = load_results(app.sweep_dir)
    assert first.pop("seconds") > 0
    assert first == {
        **{"job": 0, "status": "done", "best": False, "lr": 0.25, "model": "mlp", "value": None},
        **{"test.accuracy": 0.75, "loss": 0.5, "run": 1, "folder": "0", "failure": None},
    }
    assert second["test.accuracy"] is None and "too high" in second["failure"]
    assert list(read_csv(app)[0]) == list(second)


def test_a_running_or_killed_job_shows_what_it_logged_last(app):
    app.write("log_metrics({'loss': 0.5}); note(); wait_for('never')", top="from ddp_launcher import log_metrics")
    run = app.start()
    app.wait_for_notes(1)
    assert re.search(r"running +\S+ +0.5\n", app.status("--sort", "value"))
    run.process.kill()
    run.wait(None)
    assert [(row["status"], row["loss"]) for row in load_results(app.sweep_dir)] == [("killed", 0.5)]


@pytest.mark.parametrize(("direction", "order"), [("maximize", range(99, 70, -1)), ("minimize", range(1, 30))])
def test_a_long_table_shows_the_best_jobs_and_the_failed(app, direction, order):
    jobs = [{"overrides": [f"x={job}", "y=1"], "value": job / 100} for job in range(100)]
    jobs[0] = {"overrides": ["x=0", "y=1"], "plain_value": "NaN"}
    jobs[50] = {"overrides": ["x=50", "y=1"], "status": "failed", "failure": "rank 0 raised KeyError"}
    write_sweep(app.sweep_dir, jobs, [direction])
    table, best = app.status(), order[0]
    assert jobs_in(table) == [*order, 50]
    assert re.findall(r"^ *\* (\d+)", table, re.MULTILINE) == [str(best)]
    assert re.search(rf"Best: job {best}, with the \w+est value, {best / 100}: x={best}\n", table)
    assert "70 more" in table and "no plain number: 0." in table
    assert jobs_in(app.status("--all")) == list(range(100))


def test_pruned_jobs_are_ranked_after_the_rest_and_are_never_best(app):
    jobs = [{"status": "pruned", "metrics": {"accuracy": job}} for job in range(40)]
    write_sweep(app.sweep_dir, [*jobs, {"value": {"accuracy": -1}}], ["maximize"], ["accuracy"])
    assert jobs_in(app.status()) == list(range(40, 10, -1))
    assert best_in(app.sweep_dir) == [40]


@pytest.mark.parametrize(
    ("values", "front"),
    [([[1, 1], [2, 3], [2, 2], [3, 3], [1, 1]], [0, 1, 4]), ([[1, 5, 5], [2, 1, 1], [3, 4, 6], [3, 6, 9]], [0, 1, 3])],
)
def test_several_objectives_mark_the_pareto_front(app, values, front):
    directions = ["minimize", "maximize", "minimize"][: len(values[0])]
    write_sweep(app.sweep_dir, [{"value": value} for value in values], directions)
    assert best_in(app.sweep_dir) == front
    assert "Pareto front (lowest value.0, highest value.1" in app.status()


@pytest.mark.parametrize(("search", "shown", "best"), [("new", [0], (0, 2)), ("old", [0, 1], (1, 1))])
def test_an_earlier_runs_trial_is_best_only_if_its_search_was_continued(app, search, shown, best):
    earlier = [{"value": value, "trial": {"search": "old"}} for value in (1, 2)]
    write_sweep(app.sweep_dir, [*earlier, {"job": 0, "run": 2, "value": 3, "trial": {"search": search}}], ["minimize"])
    assert jobs_in(app.status()) == shown and f"Best: job {best[0]}," in app.status()
    assert [(row["job"], row["run"]) for row in load_results(app.sweep_dir) if row["best"]] == [best]
    table = app.status("--all")
    assert table.split()[:3] == ["job", "run", "folder"] and "Not ranked" not in table


def test_an_export_that_cannot_be_written_fails_but_a_reader_may_leave(app):
    write_sweep(app.sweep_dir, [{}])
    reading, writing = os.pipe()
    os.close(reading)
    command = [*HYDRA_DDP, "status", app.sweep_dir, "--csv"]
    with open("/dev/full", "wb") as full, open(writing, "wb") as unread:
        assert "No space left on device" in app.spawn(command, stdout=full).wait(1).output
        assert app.spawn(command, stdout=unread).wait().output == ""


def test_sort(app):
    values = ["10", "NaN", "9", '"text"', "null", "-Infinity"]
    jobs = [{"overrides": [f"x={-job}"], "plain_value": value} for job, value in enumerate(values)]
    write_sweep(app.sweep_dir, jobs)
    assert jobs_in(app.status("--sort", "value")) == [5, 2, 0, 3, 1, 4]
    assert jobs_in(app.status("--sort", "value", "--descending")) == [0, 2, 5, 3, 1, 4]
    assert [row["job"] for row in read_csv(app, "--sort", "x")] == list("543210")
    assert [job["job"] for job in json.loads(app.status("--json", "--sort", "x"))["jobs"]] == [5, 4, 3, 2, 1, 0]
    assert "no job has that. The columns are: job, status, best, x, value," in app.status("--sort", "y", code=1)


def test_text_stays_text(app):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\r1"]
    odd = ['a,"b"', "two\nlines", "[bold]é日本[/bold]", "\x1b[2J", "007"]
    jobs = [{"value": {"=name": text, "number": -1.5}} for text in formulas + odd]
    write_sweep(app.sweep_dir, [{"overrides": ["x='=A1'"], **jobs[0]}, *jobs[1:]])
    rows = read_csv(app)
    assert [row["'=name"] for row in rows] == [f"'{text}" for text in formulas] + odd
    assert (rows[0]["x"], rows[0]["number"]) == ("'=A1", "-1.5")
    assert [row["=name"] for row in load_results(app.sweep_dir)] == formulas + odd
    table = app.status()
    assert all(text in table for text in (r"two\nlines", "[bold]é日本[/bold]", r"\x1b[2J"))


def test_a_table_too_wide_names_the_columns_that_it_leaves_out(app):
    write_sweep(app.sweep_dir, [{"metrics": {f"metric_{n}": n for n in range(50)}}], ["minimize"], ["metric_49"])
    table = app.status()
    assert "metric_49" in table.splitlines()[0] and len(table.splitlines()[1]) <= 200
    assert re.search(r"No room for metric_\d+, .*--csv", table)


def test_nothing_is_unpickled_unless_asked(app):
    app.write("return [Fraction(1, 3), (1, float('inf'))][JOB]", top="from fractions import Fraction").run("+x=0,1")
    assert [row["value"] for row in load_results(app.sweep_dir, unpickle=True)] == [Fraction(1, 3), (1, math.inf)]
    for path in app.sweep_dir.glob(".ddp/jobs/*.pkl"):
        path.write_bytes(b"no pickle")
    assert [row["value"] for row in load_results(app.sweep_dir)] == ["Fraction(1, 3)", [1, math.inf]]
    assert read_csv(app)[0]["value"] == "Fraction(1, 3)"
    with pytest.raises(LauncherError, match="The value of job 0 cannot be loaded"):
        load_results(app.sweep_dir, unpickle=True)


def test_format_1_opens_and_json_keeps_its_fields(app):
    with pytest.raises(LauncherError, match="holds no sweep"):
        load_results(app.sweep_dir)
    shutil.copytree(FORMAT_1, app.sweep_dir / ".ddp/jobs")
    rows = load_results(app.sweep_dir)
    assert [(row["x"], row["value"]) for row in rows] == [(1, 1), ("bad", None), ([1, math.inf], "[1, inf]")]
    assert load_results(app.sweep_dir, unpickle=True)[2]["value"] == [1, math.inf]
    assert jobs_in(app.status()) == [0, 1, 2]
    shown = json.loads(app.status("--json"))
    assert (shown["format"], shown["live"]) == (1, False)
    for job, path in zip(shown["jobs"], sorted(FORMAT_1.glob("*.json")), strict=True):
        assert job.items() >= json.loads(path.read_text()).items()
