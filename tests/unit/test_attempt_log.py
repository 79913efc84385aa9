"""A record keeps every attempt of its job, across retries, resumes and a killed launcher."""

import json
from dataclasses import replace

import pytest

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.store.records import read_sweep
from fake_sweep import HANG, fake_sweep
from harness import wait_until


def run(sweep_dir, *endings, max_restarts=0):
    """One job, whose attempts end in these ways. Returns its attempts so far."""
    left = list(endings)

    def task(config, folder):
        if isinstance(ending := left.pop(0), Exception):
            raise ending
        if ending is HANG:
            yield HANG

    with fake_sweep(sweep_dir, task, resume=True) as sweep:
        planned = sweep.planner.plan(["x=1"], 0)
        sweep.submit(planned.with_job(spec=replace(planned.job.spec, max_restarts=max_restarts)))
        if HANG in endings:
            wait_until(lambda: not left)
            sweep.stop(StopReason.ALLOCATION_END, "The time is up")
        list(iter(sweep.next_event, None))
    (record,) = read_sweep(sweep_dir)
    return record.attempt_log


def edit_record(sweep_dir, change):
    (path,) = jobs_dir(sweep_dir).glob("*.json")
    change(record := json.loads(path.read_text()))
    path.write_text(json.dumps(record))


def test_retries_and_resumes_add_up(tmp_path):
    run(tmp_path, KeyError("a"), HANG, max_restarts=1)
    run(tmp_path, KeyError("b"))
    log = run(tmp_path, "done")
    assert [(each["status"], each["failure"]) for each in log] == [
        ("failed", "rank 0 raised KeyError('a')"),
        ("interrupted", None),
        ("failed", "rank 0 raised KeyError('b')"),
        ("done", None),
    ]
    launches = [each["launched_at"] for each in log]
    assert launches[0] == launches[1] < launches[2] < launches[3]
    assert all(each["seconds"] >= 0 and each["started_at"] >= each["launched_at"] for each in log)
    assert run(tmp_path) == log


@pytest.mark.parametrize("has_progress", [True, False])
def test_a_killed_attempt_lasted_until_its_last_progress(tmp_path, has_progress):
    def kill(record):
        record.update(status="running", seconds=None, progress_at=record["started_at"] + 7 if has_progress else None)
        record["attempt_log"][-1].update(status="running", seconds=None)

    run(tmp_path, HANG)
    edit_record(tmp_path, kill)
    killed, done = run(tmp_path, "done")
    assert (killed["status"], killed["seconds"], done["status"]) == ("running", 7 if has_progress else None, "done")


def test_a_record_without_a_log_keeps_its_last_attempt(tmp_path):
    (failed,) = run(tmp_path, KeyError("a"))
    edit_record(tmp_path, lambda record: (record.pop("attempt_log"), record.update(format=1)))
    old, new = run(tmp_path, "done")
    assert old == failed | {"launched_at": None, "n_jobs": None} and new["status"] == "done"
