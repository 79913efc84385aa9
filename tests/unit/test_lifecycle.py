"""Which of several things that happen to a job decides its status."""

import functools
import itertools

import pytest

from ddp_launcher.lifecycle import TRANSITIONS, JobStatus, Step, StopReason, next_status

TRIGGERS = {trigger.name: trigger for trigger in (*Step, *StopReason)}


def after(*triggers):
    return functools.reduce(next_status, triggers, JobStatus.WAITING)


@pytest.mark.parametrize(
    "history, status",
    [
        ("START FINISH", "done"),
        ("FINISH", "waiting"),
        ("START TIMEOUT", "failed"),
        ("START STALL", "failed"),
        ("START ALLOCATION_END", "interrupted"),
        # The first stop counts, since later ones may be its consequences.
        ("START FAILURE INTERRUPT", "failed"),
        ("START FAILURE PRUNE", "failed"),
        ("START INTERRUPT FAILURE", "interrupted"),
        ("START INTERRUPT TIMEOUT", "interrupted"),
        ("START INTERRUPT STALL", "interrupted"),
        ("START INTERRUPT PRUNE", "interrupted"),
        ("START PRUNE FAILURE", "pruned"),
        ("START PRUNE INTERRUPT", "pruned"),
        ("START CANCEL FAILURE", "cancelled"),
        # A cancel overrides a stop after which the job would run again.
        ("START FAILURE CANCEL", "cancelled"),
        ("START INTERRUPT CANCEL", "cancelled"),
        ("START PRUNE CANCEL", "pruned"),
        ("START FINISH CANCEL", "done"),
        # A stop that comes too late for the ranks loses no work, but a verdict on the job stands.
        ("START INTERRUPT FINISH", "done"),
        ("START CANCEL FINISH", "done"),
        ("START PRUNE FINISH", "pruned"),
        ("START TIMEOUT FINISH", "failed"),
        ("START STALL FINISH", "failed"),
        ("CANCEL START", "cancelled"),
        ("START FINISH FAILURE", "done"),
        # Only a job without a result goes back into the queue.
        ("START FAILURE QUEUE", "waiting"),
        ("START INTERRUPT QUEUE", "waiting"),
        ("START CANCEL QUEUE", "waiting"),
        ("START FINISH QUEUE", "done"),
        ("START PRUNE QUEUE", "pruned"),
        ("START FINISH DOUBT QUEUE", "suspect"),
        # Only a job that has run to its end becomes suspect, and no stop changes that.
        ("START FINISH DOUBT", "suspect"),
        ("START FINISH DOUBT CANCEL", "suspect"),
        ("START FINISH DOUBT TRUST", "done"),
        ("START DOUBT", "running"),
        ("START FAILURE DOUBT TRUST", "failed"),
    ],
)
def test_precedence(history, status):
    assert after(*map(TRIGGERS.get, history.split())) is JobStatus(status)


def test_only_a_finish_makes_a_job_done_and_no_stopped_job_runs_on():
    assert TRANSITIONS.keys() == set(JobStatus)
    for reasons in itertools.product(StopReason, repeat=3):
        assert after(Step.START, *reasons, Step.START) not in (JobStatus.DONE, JobStatus.RUNNING, JobStatus.WAITING)
