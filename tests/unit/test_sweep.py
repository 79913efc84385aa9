"""Submitting, stopping, and the events that a client gets."""

import signal
import threading

import pytest

from ddp_launcher.coordinator.events import SlotFree
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.store.records import read_sweep
from fake_sweep import HANG, fake_sweep, make_job
from harness import wait_until


class Unloadable:
    def __reduce__(self):
        return exit_with, (3,)


def exit_with(code):
    raise SystemExit(code)


def task(config, folder):
    if config["x"] == "hang":
        yield HANG
    assert config["x"] != "bad"
    return Unloadable() if config["x"] == "unloadable" else config["x"]


def submit(sweep, *values):
    for num, value in enumerate(values):
        sweep.run([f"x={value}"], num)


def outcomes(sweep):
    return sorted(iter(sweep.next_event, None), key=lambda outcome: outcome.job.num)


def test_outcomes_and_records_have_the_same_status(tmp_path):
    with fake_sweep(tmp_path, task) as sweep:
        sweep.cancel_job(3)
        submit(sweep, "a", "bad", "unloadable", "b")
        ended = outcomes(sweep)
    assert [outcome.status for outcome in ended] == ["done", "failed", "done", "cancelled"]
    assert [record.status for record in read_sweep(tmp_path)] == ["done", "failed", "done", "cancelled"]
    assert [outcome.value for outcome in ended] == ["a", None, None, None]
    assert sweep.first_failure is ended[1] and "SystemExit: 3" in ended[2].failure.summary


def test_a_client_never_waits_when_nothing_can_come(tmp_path):
    with fake_sweep(tmp_path, task) as sweep:
        assert sweep.next_event() is None
        for _ in range(2):
            sweep.request_slot(make_job(tmp_path, [], 0))
        assert [sweep.next_event(), sweep.next_event()] == [SlotFree(), None]


@pytest.mark.parametrize(
    "on_failure, statuses, values",
    [("stop", ["failed", "waiting"], [None, None]), ("ignore", ["failed", "done"], [9, "a"])],
)
def test_failure_policies(tmp_path, on_failure, statuses, values):
    with fake_sweep(tmp_path, task, on_failure=on_failure, failure_value=9) as sweep:
        submit(sweep, "bad", "a")
        ended = outcomes(sweep)
        assert sweep.is_ending == bool(sweep.first_failure) == (on_failure == "stop")
    assert ([outcome.status for outcome in ended], [outcome.value for outcome in ended]) == (statuses, values)


@pytest.mark.parametrize(
    "reason, statuses",
    [
        (StopReason.INTERRUPT, ["interrupted", "waiting"]),
        (StopReason.ALLOCATION_END, ["interrupted", "waiting"]),
        (StopReason.CANCEL, ["cancelled", "cancelled"]),
    ],
)
def test_stopping_the_sweep(tmp_path, reason, statuses):
    with fake_sweep(tmp_path, task) as sweep:
        submit(sweep, "hang", "a")
        wait_until(lambda: sweep.node.started)
        sweep.stop(reason, "The test", signal.SIGINT)
        assert [outcome.status for outcome in outcomes(sweep)] == statuses
        assert (sweep.stop_signal, sweep.first_failure) == (signal.SIGINT, None)


def test_a_crash_on_another_thread_wakes_the_client(tmp_path):
    with pytest.raises(LauncherError, match="the cause"), fake_sweep(tmp_path, task) as sweep:
        submit(sweep, "hang")
        threading.Thread(target=sweep.node.loop.crash, args=[ValueError("the cause")]).start()
        sweep.next_event()


@pytest.mark.parametrize("slow_status", [JobStatus.WAITING, JobStatus.RUNNING, JobStatus.DONE])
def test_a_slow_write_delays_only_its_own_job(tmp_path, slow_status):
    disk_answers = threading.Event()

    class SlowFolder(SweepFolder):
        def save(self, record, pickled_value=None):
            if (record.job, record.status) == (0, slow_status):
                assert disk_answers.wait(60)
            super().save(record, pickled_value)

    with fake_sweep(tmp_path, task, SlowFolder, n_jobs=2) as sweep:
        submit(sweep, *"abcd")
        ended = set()
        while not ended >= {1, 2, 3}:
            ended.add(sweep.next_event().job.num)
        assert slow_status is JobStatus.DONE or 0 not in sweep.node.started  # no rank runs without a record
        disk_answers.set()
        outcomes(sweep)
    assert [record.status for record in read_sweep(tmp_path)] == ["done"] * 4


def test_a_value_that_cannot_be_unpickled_fails_the_sweep_but_not_its_job(tmp_path):
    with fake_sweep(tmp_path, task) as sweep:
        submit(sweep, "unloadable")
        (outcome,) = outcomes(sweep)
    assert outcome.status == "done" and sweep.first_failure is outcome
