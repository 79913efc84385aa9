"""Seeing a running sweep from another process: `status`, and `status --watch`."""

import argparse
import io
import threading
import time
from dataclasses import replace

import pytest

from ddp_launcher.cli import status
from ddp_launcher.cli.watch import News, PlainView
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report.live import LiveView, estimate_left_s
from ddp_launcher.results.queries import load_results
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.store.record_cache import RecordCache
from ddp_launcher.store.records import read_sweep, write_record
from report.stored_sweep import table_of, write_sweep

STALL = "rank 1 waits for rank 0, which is at train.py:9"


def running(quiet_s=0, **fields):
    return {"status": "running", "started_at": time.time() - 7200, "progress_at": time.time() - quiet_s, **fields}


def view_of(records):
    return LiveView(records, None, {}, threading.RLock(), io.StringIO())


def test_status_shows_the_step_the_last_progress_and_a_stall_only_while_the_job_runs(tmp_path):
    write_sweep(tmp_path, [{"step": 9, "stall": STALL}, running(3600, step=0), running(5400, stall=STALL)])
    lines = [" ".join(line.split()) for line in table_of(tmp_path, is_live=True).splitlines()]
    assert lines[:1] + lines[2:] == [
        "job status time step progress",
        "0 done 1.0s",
        "1 running 2h00m 0 1h00m ago",
        f"2 running 2h00m 1h30m ago stalled: {STALL}",
        "3 jobs: 1 done, 2 running (1 stalled)",
        f"Stalled: job 2. To see each rank: hydra-ddp stacks {tmp_path}",
    ]
    assert [(row["step"], row["stall"]) for row in load_results({tmp_path: True})] == [
        (None, None),
        (0, None),
        (None, STALL),
    ]
    assert table_of(tmp_path).split()[:3] == ["job", "status", "time"] and "talled" not in table_of(tmp_path).replace(
        str(tmp_path), ""
    )


def test_the_step_belongs_to_the_metrics_beside_it_although_the_record_is_behind(tmp_path):
    write_sweep(tmp_path, [running(step=0, curves={"loss": [3, 2, 1]})])
    assert [(row["step"], row["loss"]) for row in load_results({tmp_path: True})] == [(2, 1)]


def test_a_stalled_job_is_seen_among_many(tmp_path):
    write_sweep(tmp_path, [running()] * 40 + [running(3600, step=7, stall=STALL)])
    assert STALL in table_of(tmp_path, is_live=True)
    lines = [line.plain for line in view_of(read_sweep(tmp_path)).lines(80, 24)]
    assert lines[:3] == [
        "41 jobs: 41 running (1 stalled)",
        "job 40     2h00m  step 7  progress 1h00m ago",
        f"  stalled: {STALL}",
    ]
    assert lines[-1] == "and 33 more running"


def test_only_records_that_have_changed_are_read_again(tmp_path):
    write_sweep(tmp_path, [{}, {"status": "waiting"}, {"status": "waiting"}, {}])
    cache, files = RecordCache(tmp_path), sorted(jobs_dir(tmp_path).iterdir())
    before = cache.read()
    write_record(tmp_path, replace(before[1], status=JobStatus.DONE))
    files[2].unlink()
    files[3].write_text("{")
    after = cache.read()
    assert after[0] is before[0] and [(each.job, each.status) for each in after] == [(0, "done"), (1, "done")]


def test_without_a_terminal_only_changes_are_printed(tmp_path):
    write_sweep(tmp_path, [{"status": "failed", "failure": "earlier"}, running(step=1), running(step=2)])
    records = read_sweep(tmp_path)
    news, plain = News(), PlainView(view_of(records))

    def printed(now):
        return news.take(records) + plain.take(records, now)

    first = printed(0)
    assert "step 1" in first and "earlier" not in first and printed(1) == ""
    records[1].status, records[1].failure = JobStatus.FAILED, "a\x1b[2J"
    assert printed(2) == "Job 1 failed: a\\x1b[2J\n3 jobs: 2 failed, 1 running\n"
    records[2].stall = STALL
    assert STALL in printed(3) and printed(62) == "" and STALL in printed(63)


def test_a_watcher_does_not_guess_how_long_a_search_goes_on(tmp_path):
    write_sweep(tmp_path, [{"seconds": 10}, running(), {"status": "waiting"}])
    records = read_sweep(tmp_path)
    assert estimate_left_s(records, None) == 10
    assert estimate_left_s([replace(record, trial={"search": "a"}) for record in records], None) is None


@pytest.mark.parametrize(
    "words, error",
    [([], "holds no sweep"), (["other"], "one sweep, and got 2"), (["--mean-over", "seed"], "--mean-over is for the")],
)
def test_what_watch_refuses(tmp_path, words, error):
    status.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(LauncherError, match=error):
        status.execute(parser.parse_args(["--watch", str(tmp_path), *words]))
