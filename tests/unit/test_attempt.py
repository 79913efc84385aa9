"""An attempt's effects. It has two ranks: rank 0 on node b, and rank 1 on node a."""

import signal
from collections import Counter
from dataclasses import replace
from datetime import datetime

import pytest

from ddp_launcher.coordinator.attempt import Attempt, Layout, NodeReport
from ddp_launcher.coordinator.effects import (
    AnswerRank0,
    EndAttempt,
    GiveUpNode,
    ReadyToStart,
    ReportFailure,
    Send,
    SetTimer,
    Timer,
)
from ddp_launcher.coordinator.failure import Failure
from ddp_launcher.coordinator.inputs import PrunerAnswer, StartRecorded
from ddp_launcher.coordinator.job import Job, JobState
from ddp_launcher.coordinator.placement import Demand, Room
from ddp_launcher.coordinator.ranks import Ranks
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.protocol import node as m
from ddp_launcher.protocol.watch import Frame, Look, RankView, Seen

NODES, GRACE_S = "ba", 30
RECORDED = StartRecorded(0, m.Stamp("record.json", started_at=200), first_started_at=100)
CANCEL, INTERRUPT = m.Stop(StopReason.CANCEL, GRACE_S), m.Stop(StopReason.INTERRUPT, GRACE_S)
LOST_PEER = "RuntimeError: [gloo] Connection closed by peer"
JOB = Job(m.JobSpec(7, "", b"", "/7", {}, False, "auto", 1, 0), [], [], Demand(), 60, "")


def new_attempt(job=JOB, **state):
    shares = {node: m.NodeShare(rank, 2, range(rank, rank + 1), 2, ("0",), 1) for rank, node in enumerate(NODES)}
    return Attempt(0, JobState(job, 0, JobStatus.WAITING, **state), Layout(shares, "b", True), GRACE_S)


def admitted(attempt):
    tell(attempt, NodeReport("a", m.Prepared(0)), NodeReport("b", m.Prepared(29500)))
    attempt.admit(Room())
    return attempt


@pytest.fixture
def attempt():
    tell(running := admitted(new_attempt()), RECORDED)
    return running


def tell(attempt, *events):
    """A rank's event comes from that rank's node."""
    inputs = [NodeReport(NODES[e.rank], e) if isinstance(e, m.AttemptEvent) else e for e in events]
    return [effect for event in inputs for effect in attempt.handle(event)]


def exited(rank, code=0, stopped=False):
    return m.Exited(rank, code, "", stopped)


def finishes(rank):
    return m.Returned(rank, True), exited(rank)


def raised(rank, text="ValueError"):
    return m.Raised(rank, f"raised {text}", text, None)


def sent(effects, kind):
    return [effect for effect in effects if isinstance(effect, Send) and isinstance(effect.command, kind)]


def reports(effects):
    return [effect.failure.summary for effect in effects if isinstance(effect, ReportFailure)]


def end(attempt):
    effects = tell(attempt, *[NodeReport(node, m.Ended()) for node in attempt.active_nodes])
    if SetTimer(Timer.SIGNAL_EXPLAINED, 1) in effects:
        effects += tell(attempt, Timer.SIGNAL_EXPLAINED)
    assert effects.count(EndAttempt()) == 1 and effects[-1] == EndAttempt()
    return effects


def test_ranks_start_once_all_nodes_are_prepared_and_the_start_is_recorded():
    attempt = new_attempt()
    assert tell(attempt, NodeReport("a", m.Locked())) == [Send("b", m.Locked())]  # by name, not by rank
    assert tell(attempt, NodeReport("b", m.Locked()), NodeReport("a", m.Prepared(0))) == []
    assert tell(attempt, NodeReport("b", m.Prepared(29500))) == [ReadyToStart()]
    assert attempt.admit(Room()).hosts == ["b", "a"]
    start = m.Start("b", 29500, 0, datetime.fromtimestamp(100), None, RECORDED.stamp, True)
    timers = [SetTimer(Timer.LOOK, 5), SetTimer(Timer.TIMEOUT, 60)]
    assert tell(attempt, RECORDED) == [Send("b", start), Send("a", start), *timers]


@pytest.mark.parametrize("meanwhile, starts", [((), 2), ((CANCEL,), 0)])
def test_ranks_wait_for_an_earlier_attempts_end_on_a_lost_node(meanwhile, starts):
    attempt = admitted(new_attempt(may_still_run=True))
    assert [effect.timer for effect in tell(attempt, RECORDED)] == [Timer.FENCE_PASSED]
    assert len(sent(tell(attempt, *meanwhile, Timer.FENCE_PASSED), m.Start)) == starts


def test_rank_0_is_released_and_hears_its_end_answer_when_its_peers_have_finished(attempt):
    assert tell(attempt, NodeReport("b", m.TaskEnded())) == []
    assert tell(attempt, *finishes(1))[-2:] == [Send("b", m.Release()), AnswerRank0("b", m.EndAnswer(is_final=True))]
    assert not reports(tell(attempt, *finishes(0), Timer.TIMEOUT) + end(attempt))
    assert attempt.status is JobStatus.DONE


def test_the_first_cause_stops_all_nodes_and_is_reported_once(attempt):
    assert not sent(tell(attempt, raised(0, LOST_PEER)), m.Stop)
    effects = tell(attempt, raised(1), exited(1, 1), exited(0, -signal.SIGSEGV), Timer.NO_CAUSE_FOUND) + end(attempt)
    assert sent(effects, m.Stop) == [Send(node, m.Stop(StopReason.FAILURE, GRACE_S)) for node in NODES]
    assert (attempt.status, reports(effects)) == (JobStatus.FAILED, ["rank 1 on a raised ValueError"])


def test_a_lost_peer_is_blamed_on_the_rank_that_left(attempt):
    tell(attempt, *finishes(1), raised(0, LOST_PEER), exited(0, 1))
    assert reports(end(attempt)) == ["rank 1 ended while rank 0 was waiting for it in a collective"]


NCCL_LOST_PEER = """torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error
ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error.
Last error:
socketProgress: Connection closed by remote peer node<40312>"""


@pytest.mark.parametrize(
    "text, is_symptom",
    [
        (NCCL_LOST_PEER, True),
        ("torch.distributed.DistNetworkError: failed to recv, got 0 bytes", True),
        ("torch.distributed.DistNetworkError: Failed to recv, got 0 bytes.", True),
        (NCCL_LOST_PEER.rpartition("\n")[0] + "\nCuda failure 2 'out of memory'", False),
        ("DistBackendError: NCCL error\n\nDuring handling of it:\n\nOSError: Connection refused", False),
    ],
)
def test_a_rank_that_has_only_lost_its_peer_is_not_blamed(attempt, text, is_symptom):
    (summary,) = reports(tell(attempt, raised(0, text), raised(1)))
    assert summary.startswith("rank 1" if is_symptom else "rank 0")


def test_nccls_error_stays_in_a_report_that_blames_the_rank_that_left(attempt):
    tell(attempt, *finishes(1), raised(0, NCCL_LOST_PEER), exited(0, 1))
    end(attempt)
    assert attempt.failure.summary.startswith("rank 1 ended") and NCCL_LOST_PEER in attempt.failure.detail


@pytest.mark.parametrize("answers", [True, False])
def test_a_watchdogs_abort_is_reported_with_the_ranks_of_other_nodes(attempt, answers):
    words = "  what():  [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)\n"
    effects = tell(attempt, m.Exited(1, -signal.SIGABRT, words, False))
    (look,) = {each.command for each in sent(effects, Look)}
    assert look.is_before_stop and not sent(effects, m.Stop)
    if answers:
        tell(attempt, NodeReport("b", Seen(look.number, (RankView(0, (Frame("/t.py", 9, "load"),)),), 0)))
    (summary,) = reports(tell(attempt, Timer.NO_CAUSE_FOUND) + end(attempt))
    assert summary.endswith("SIGABRT: Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7)")
    assert ("Rank 0 is at t.py:9" if answers else "They had ended too") in attempt.failure.detail


@pytest.mark.parametrize("has_lost_a_peer", [False, True])
def test_a_stall_fails_the_attempt_unless_its_ranks_are_stopping_after_an_error(has_lost_a_peer):
    attempt = new_attempt(replace(JOB, stall_s=20, fails_on_stall=True))
    effects = tell(admitted(attempt), RECORDED, *[raised(0, LOST_PEER)] * has_lost_a_peer)
    for quiet_s in (5, 10, 15, 20):
        (look,) = {each.command for each in sent(tell(attempt, Timer.LOOK), Look)}
        answers = [NodeReport(node, Seen(look.number, (RankView(rank),), quiet_s)) for rank, node in enumerate(NODES)]
        effects += tell(attempt, *answers)
    assert [each.command.reason for each in sent(effects, m.Stop)] == [StopReason.STALL] * 2 * (not has_lost_a_peer)
    end(attempt)
    assert attempt.status is JobStatus.FAILED and ("stall_s" in attempt.failure.summary) is not has_lost_a_peer


def test_a_rank_that_waits_for_an_ended_rank_is_found_although_another_has_joined_and_gone_on():
    ranks = Ranks(world_size=3, joins=Counter([2, 0]), finished=[2])
    assert ranks.find_hopeless_join() is None
    ranks.finished.append(1)
    assert ranks.find_hopeless_join().summary == "rank 1 ended while rank 0 was waiting for it in a collective"


def test_a_node_that_does_not_report_its_end_is_given_up(attempt):
    assert tell(attempt, CANCEL)[-1].timer is Timer.END_OVERDUE
    tell(attempt, NodeReport("a", m.Ended()))
    assert tell(attempt, Timer.END_OVERDUE) == [GiveUpNode("b")]


def test_the_pruners_answers(attempt):
    assert tell(attempt, PrunerAnswer(0, 1, prune=False)) == [Send(node, m.ContinueTrial(1)) for node in NODES]
    stop = m.Stop(StopReason.PRUNE, GRACE_S, question=2)
    assert sent(tell(attempt, PrunerAnswer(0, 2, prune=True)), m.Stop) == [Send(node, stop) for node in NODES]
    assert tell(attempt, PrunerAnswer(0, 3, prune=False), raised(1), Timer.TIMEOUT) == []
    assert not reports(end(attempt)) and attempt.status is JobStatus.PRUNED


@pytest.mark.parametrize(
    "events, status",
    [
        ((CANCEL, *finishes(1), *finishes(0)), "done"),
        ((CANCEL, *finishes(1), m.Returned(0, True), Timer.TIMEOUT, exited(0)), "done"),
        ((exited(1), *finishes(0)), "done"),
        ((*finishes(1), exited(0)), "failed"),
        ((CANCEL, *finishes(0), m.Returned(1, True, stopped=True), exited(1, stopped=True)), "cancelled"),
        # The script catches its task's error, and exits with 0.
        ((*finishes(0), raised(1, LOST_PEER), exited(1)), "failed"),
        ((INTERRUPT, *finishes(0), raised(1), exited(1)), "interrupted"),
        # A fault that comes too late to change the status still spoils the result.
        ((INTERRUPT, Failure("it read another job's file"), *finishes(0), *finishes(1)), "interrupted"),
        # SIGTERM kills a rank in its exit handlers.
        ((*finishes(0), m.Returned(1, True), m.Signalled(1, 15), exited(1, -15, stopped=True)), "interrupted"),
    ],
)
def test_a_job_is_done_only_if_every_rank_ran_to_its_own_end(attempt, events, status):
    tell(attempt, *events)
    end(attempt)
    assert attempt.status is JobStatus(status)


@pytest.mark.parametrize(
    "then, report",
    [
        ((), ["rank 1 on a got SIGTERM before it had finished"]),
        ((NodeReport("a", m.Ended("got SIGTERM", node_lost=True)),), ["node a got SIGTERM"]),
        ((INTERRUPT,), []),
    ],
    ids=["to the rank", "to its whole node", "to the whole sweep"],
)
def test_a_signal_stops_the_peers_at_once_and_is_explained_at_the_end(attempt, then, report):
    effects = tell(attempt, m.Signalled(1, signal.SIGTERM), raised(0, LOST_PEER), NodeReport("b", m.TaskEnded()))
    assert sent(effects, m.Stop) == [Send(node, INTERRUPT) for node in NODES]
    assert effects[-1] == AnswerRank0("b", m.EndAnswer(is_final=False))  # the job may yet be retried
    assert reports(effects + tell(attempt, *then) + end(attempt)) == report
    assert attempt.status is JobStatus.INTERRUPTED


def test_a_cancel_that_reaches_the_ranks_before_the_launcher_is_a_cancel(attempt):
    tell(attempt, m.Signalled(0, 15), exited(0, -15, stopped=True), exited(1, -15, stopped=True))
    assert EndAttempt() not in tell(attempt, *[NodeReport(node, m.Ended()) for node in attempt.active_nodes])
    tell(attempt, m.Stop(StopReason.CANCEL, 30))
    assert tell(attempt, Timer.SIGNAL_EXPLAINED) == [EndAttempt()]
    assert (attempt.status, attempt.failure) == ("cancelled", None)
