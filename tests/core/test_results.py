"""The final table, `hydra-ddp status` and `load_results`."""

import csv
import io
import json
import math
import os
import re
import shutil
import subprocess
from datetime import date
from pathlib import Path

import pytest

from ddp_launcher import load_results
from ddp_launcher.errors import LauncherError
from harness import HYDRA_DDP
from report.stored_sweep import write_sweep

FORMAT_1 = Path(__file__).parent / "format_1"


def jobs_in(table):
    return [int(job) for job in re.findall(r"^[* ]*(\d+)  ", table, re.MULTILINE)]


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
    assert head == ["job", "lr", "status", "time", "test.accuracy", "loss", "peak", "RAM"]
    assert done[:3] + done[4:6] == ["0", "0.25", "done", "0.75", "0.5"]
    assert failed[:3] + failed[4:5] == ["1", "2", "failed", "4"] and "too high" in " ".join(failed)
    assert "In all jobs: +model=mlp" in table and "*" not in table

    first, second = load_results(app.sweep_dir)
    assert first.pop("seconds") > 0 and first.pop("code") == second["code"]
    assert first.pop("peak_memory_mb") > 0 and second["peak_memory_mb"] > 0
    assert first == {
        **{"job": 0, "status": "done", "best": False, "lr": 0.25, "model": "mlp", "value": None},
        **{"test.accuracy": 0.75, "loss": 0.5, "run": 1, "folder": "0", "failure": None},
        **{"peak_gpu_memory_mb": None, "gpu_use_percent": None},
    }
    assert second["test.accuracy"] is None and "too high" in second["failure"]
    assert list(read_csv(app)[0]) == list(second)


def test_a_sweep_with_repeats_ends_with_a_verdict_and_never_mixes_an_edited_config(app):
    app.write("return cfg.lr * (1 + cfg.seed**2 / 10)", config="{seed: 0, lr: 1}").run("seed=0,1", mean_over="seed")
    app.file("config.yaml", "{seed: 0, lr: 9}")
    output = app.run("seed=1,2", mean_over="seed", resume=True)
    assert output.endswith(app.status("--mean-over", "seed")) and "11.25" in output
    assert [(row["lr"], row["n"]) for row in load_results(app.sweep_dir, mean_over="seed")] == [(1, 1), (9, 2)]


def test_a_running_or_killed_job_shows_what_it_logged_last(app):
    app.write("log_metrics({'loss': 0.5}); note(); wait_for('never')", top="from ddp_launcher import log_metrics")
    run = app.start()
    app.wait_for_notes(1)
    assert re.search(r"running +\S+ +(0 +)?\d+s ago +0.5\b", app.status("--sort", "value"))
    run.process.kill()
    run.wait(None)
    assert [(row["status"], row["loss"]) for row in load_results(app.sweep_dir)] == [("killed", 0.5)]


def test_status_shows_an_earlier_searchs_trials_only_with_all(app):
    earlier = [{"value": value, "trial": {"search": "old"}} for value in (1, 2)]
    write_sweep(app.sweep_dir, [*earlier, {"job": 0, "run": 2, "value": 3, "trial": {"search": "new"}}], ["minimize"])
    assert jobs_in(app.status()) == [0]
    assert jobs_in(app.status("--all")) == [0, 0, 1]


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


def test_nothing_is_unpickled_unless_asked(app):
    app.write("return [date(2020, 1, 3), (1, float('inf'))][JOB]", top="from datetime import date").run("+x=0,1")
    assert [row["value"] for row in load_results(app.sweep_dir, unpickle=True)] == [date(2020, 1, 3), (1, math.inf)]
    for path in app.sweep_dir.glob(".ddp/jobs/*.pkl"):
        path.write_bytes(b"no pickle")
    assert [row["value"] for row in load_results(app.sweep_dir)] == ["datetime.date(2020, 1, 3)", [1, math.inf]]
    assert read_csv(app)[0]["value"] == "datetime.date(2020, 1, 3)"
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
    assert (shown["format"], shown["live"]) == (2, False)
    for job, path in zip(shown["jobs"], sorted(FORMAT_1.glob("*.json")), strict=True):
        assert job.items() >= (json.loads(path.read_text()) | {"format": 2}).items()
