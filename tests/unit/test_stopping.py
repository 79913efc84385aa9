"""A supervisor's decisions, for a job of two ranks."""

import math
from dataclasses import replace
from signal import SIGINT, SIGKILL, SIGSEGV, SIGTERM, SIGUSR1, SIGUSR2

import pytest

from ddp_launcher.lifecycle import StopReason
from ddp_launcher.node.supervisor.stopping import Stopping
from ddp_launcher.protocol.node import Exited, Raised, Returned, Signalled, Stop, TaskEnded


def supervising(*handlers):
    """Takes the pairs of rank and signal that have a handler."""
    return Stopping([0, 1], lambda rank, signum: (rank, signum) in handlers)


def timeline(stopping, stop, now=100):
    """Each signal that a stop leads to, as (seconds after the stop, rank, signal)."""
    sent = [(0, *delivery) for delivery in stopping.on_stop(stop, now)]
    while (due := stopping.next_deadline) < math.inf:
        assert stopping.due_signals(due - 0.01) == []
        sent += [(due - now, *delivery) for delivery in stopping.due_signals(due)]
    return sent


def to_both(*steps):
    return [(seconds, rank, signum) for seconds, signum in steps for rank in (0, 1)]


@pytest.mark.parametrize(
    "stop, steps",
    [
        (Stop(StopReason.FAILURE, 30), [(0, SIGTERM), (30, SIGKILL)]),
        (Stop(StopReason.CANCEL, 30), [(0, SIGTERM), (30, SIGKILL)]),
        (Stop(StopReason.ALLOCATION_END, 30), [(0, SIGTERM), (30, SIGKILL)]),
        (Stop(StopReason.INTERRUPT, 30, SIGINT), [(0, SIGINT), (30, SIGKILL)]),
        (Stop(StopReason.INTERRUPT, 0), [(0, SIGTERM), (0, SIGKILL)]),
        (Stop(StopReason.TIMEOUT, 30), [(0, SIGTERM), (30, SIGKILL)]),
        (Stop(StopReason.PRUNE, 30, question=2), [(30, SIGKILL)]),
    ],
)
def test_each_stop_asks_waits_and_kills_and_nothing_after_it_counts(stop, steps):
    stopping = supervising()
    assert timeline(stopping, stop) == to_both(*steps)
    assert stopping.on_signal(0, SIGTERM) == []
    assert stopping.on_report(0, Returned(0, False)) == [Returned(0, False, stopped=True)]
    assert stopping.on_exit(1, -SIGTERM, "") == [Exited(1, -SIGTERM, "", stopped=True)]


@pytest.mark.parametrize("grace_s, killed_after", [(0, 0), (5, 5), (100, 20)])
def test_a_repeated_stop_only_shortens_the_wait(grace_s, killed_after):
    stopping = supervising()
    stopping.on_stop(Stop(StopReason.INTERRUPT, 30), 90)
    stopping.due_signals(90)
    assert timeline(stopping, Stop(StopReason.CANCEL, grace_s)) == to_both((killed_after, SIGKILL))


def test_a_rank_that_has_reported_runs_its_exit_handlers_in_peace_and_a_reaped_one_gets_nothing():
    stopping = supervising()
    assert stopping.on_report(0, Returned(0, False)) == [Returned(0, False)]
    stopping.on_reaped(1)
    assert timeline(stopping, Stop(StopReason.FAILURE, 30)) == [(30, 0, SIGKILL)]
    assert stopping.on_exit(0, -SIGKILL, "") == [Exited(0, -SIGKILL, "", stopped=True)]


def test_a_stop_that_comes_after_the_task_leaves_its_result():
    stopping = supervising()
    stopping.on_report(0, TaskEnded())
    stopping.on_stop(Stop(StopReason.INTERRUPT, 30), 51)
    assert stopping.on_signal(0, SIGTERM) == []
    assert stopping.on_report(0, Returned(0, False)) == [Returned(0, False)]
    assert stopping.on_exit(0, 0, "") == [Exited(0, 0, "", stopped=False)]


def test_at_the_time_limit_ranks_are_warned_and_one_that_saves_is_not_torn():
    sent = timeline(supervising((0, SIGUSR1)), Stop(StopReason.ALLOCATION_END, 30))
    assert sent == [*to_both((0, SIGUSR1)), (15, 1, SIGTERM), *to_both((30, SIGKILL))]
    stopping = supervising((0, SIGUSR1), (0, SIGUSR2), (0, SIGTERM))
    sent = timeline(stopping, Stop(StopReason.ALLOCATION_END, 30))
    assert sent == to_both((0, SIGUSR2), (15, SIGTERM), (30, SIGKILL))


@pytest.mark.parametrize("signum", [SIGTERM, SIGINT])
def test_a_signal_from_outside_interrupts_the_job_and_is_not_sent_again(signum):
    stopping = supervising()
    assert stopping.on_signal(1, signum) == [Signalled(1, signum)]
    assert stopping.on_signal(1, signum) == []
    assert timeline(stopping, Stop(StopReason.INTERRUPT, 30)) == [(0, 0, SIGTERM), *to_both((30, SIGKILL))]
    assert stopping.on_report(1, Returned(1, False)) == [Returned(1, False, stopped=True)]


def test_a_signal_to_the_supervisor_interrupts_the_ranks_that_are_in_their_task():
    stopping = supervising()
    stopping.on_report(0, Returned(0, False))
    assert stopping.on_own_signal(SIGTERM) == [Signalled(1, SIGTERM)]


@pytest.mark.parametrize("signum, is_interrupted", [(SIGTERM, True), (SIGUSR1, True), (SIGKILL, False)])
def test_death_by_a_signal(signum, is_interrupted):
    events = supervising().on_exit(0, -signum, "")
    assert events == [Signalled(0, signum)] * is_interrupted + [Exited(0, -signum, "", is_interrupted)]


@pytest.mark.parametrize("report", [TaskEnded(), Returned(0, False), Raised(0, "", "", None)])
def test_a_task_that_has_handled_a_user_signal_runs_on_and_is_interrupted_however_it_ends(report):
    stopping = supervising()
    assert stopping.on_signal(0, SIGUSR1) == [] and stopping.next_deadline == math.inf
    assert stopping.on_report(0, report) == [Signalled(0, SIGUSR1), replace(report, stopped=True)]
    assert stopping.on_exit(0, 0, "") == [Exited(0, 0, "", stopped=True)]


def test_a_user_signal_after_the_task_leaves_its_result():
    stopping = supervising()
    stopping.on_report(0, TaskEnded())
    stopping.on_signal(0, SIGUSR1)
    assert stopping.on_report(0, Returned(0, False)) == [Returned(0, False)]
    assert stopping.on_exit(0, 0, "") == [Exited(0, 0, "", stopped=False)]


@pytest.mark.parametrize("code, is_interrupted", [(0, True), (1, True), (-SIGSEGV, False)])
def test_a_user_signal_explains_an_exit_but_no_crash(code, is_interrupted):
    stopping = supervising()
    stopping.on_signal(1, SIGUSR2)
    assert stopping.on_exit(1, code, "")[:-1] == [Signalled(1, SIGUSR2)] * is_interrupted


def test_a_peer_that_still_saves_after_a_user_signal_gets_the_whole_grace():
    stopping = supervising()
    stopping.on_signal(1, SIGUSR1)
    assert timeline(stopping, Stop(StopReason.INTERRUPT, 30)) == [(0, 0, SIGTERM), *to_both((30, SIGKILL))]


def test_a_rank_that_prunes_its_job_is_stopped_at_once():
    stopping = supervising()
    stopping.on_pruned(1)
    assert stopping.on_exit(1, 0, "") == [Exited(1, 0, "", stopped=True)]


@pytest.mark.parametrize("reason", [None, *StopReason])
def test_an_error_during_a_stop_is_shown_unless_the_job_has_a_failure_report(reason):
    stopping = supervising()
    if reason:
        stopping.on_stop(Stop(reason, 30), 0)
    assert stopping.would_hide(Raised(0, "", "", None)) == (
        reason not in (None, StopReason.FAILURE, StopReason.DEADLOCK)
    )
    assert not stopping.would_hide(Raised(0, "", "", None, is_consequence=True))
