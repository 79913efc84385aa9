"""What the coordinator makes of its looks into the ranks: stalls, deadlocks, and the words for them."""

import sys
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_launcher import whereabouts
from ddp_launcher.compat.torch import waits
from ddp_launcher.coordinator.deadlock import is_deadlock
from ddp_launcher.coordinator.effects import Publish, Send, SetTimer
from ddp_launcher.coordinator.events import JobWatched, Notice, StacksTaken
from ddp_launcher.coordinator.watch import Watch
from ddp_launcher.protocol.watch import Collective, Frame, RankView, Seen
from fake_sweep import make_job
from harness import wait_until

BARRIER = Collective("barrier", (0, 1), "0", number=9)
REDUCE = Collective("all_reduce", (0, 1), "0", "of [5]", number=9)
THREAD = ((Frame("/lab/train.py", 3, "upload", is_users=True),),)


def at(line):
    return (Frame("/lab/train.py", line, "main", "step()", is_users=True), Frame("/torch/c10d.py", 70, "call"))


def blocked(rank, collective, since=1.0, **more):
    pending = frozenset() if collective.is_point_to_point else frozenset({collective})
    return RankView(rank, at(10 + rank), waits_in=collective, pending=pending, blocked_since=since, **more)


def busy(rank, line=5):
    return RankView(rank, at(line))


@pytest.mark.parametrize(
    "first, second, is_proven",
    [
        (BARRIER, REDUCE, True),
        (REDUCE, replace(REDUCE, sizes="of [6]"), True),
        (REDUCE, replace(REDUCE, group="1"), True),
        (replace(REDUCE, peer="from rank 0"), replace(REDUCE, peer="from rank 1"), True),
        (*[Collective("recv", (0, 1), "0", is_point_to_point=True)] * 2, True),
        (REDUCE, REDUCE, False),  # it may only be slow
        (REDUCE, replace(REDUCE, number=11), False),  # `send` and `recv` take numbers on some ranks only
        (REDUCE, replace(REDUCE, peer="from rank 1"), False),  # one rank's argument is not known
    ],
)
def test_two_blocked_ranks_are_in_a_deadlock_unless_their_calls_may_match(first, second, is_proven):
    assert is_deadlock([blocked(0, first), blocked(1, second)]) is is_proven


def test_one_rank_that_is_not_blocked_may_free_the_others():
    assert not is_deadlock([blocked(0, BARRIER), blocked(1, REDUCE, since=None)])
    assert not is_deadlock([blocked(0, BARRIER), busy(1)])
    assert not is_deadlock([])


def test_a_rank_that_has_finished_frees_nobody():
    finished = RankView(0, blocked_since=1.0, remark="has finished")
    assert is_deadlock([finished, blocked(1, Collective("new_group", (0, 1)))])
    assert not is_deadlock([finished])


def test_another_thread_may_make_a_missing_call_but_cannot_mend_a_mismatch():
    assert is_deadlock([blocked(0, BARRIER, other_stacks=THREAD), blocked(1, REDUCE)])
    assert not is_deadlock([blocked(0, BARRIER, other_stacks=THREAD), blocked(1, replace(REDUCE, group="1"))])
    # Rank 0's hook for call 9 still runs on a thread of gloo's, and rank 1 is at the next call.
    assert not is_deadlock([blocked(0, REDUCE, other_stacks=THREAD), blocked(1, replace(BARRIER, number=10))])


GROUPS = {"0": (0, 1, 2), "1": (0, 1), "2": (1, 2)}
CALLS = st.lists(st.tuples(st.sampled_from(list(GROUPS)), st.sampled_from(["barrier", "all_reduce"])), max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.tuples(CALLS, CALLS, CALLS))
def test_the_proof_holds_exactly_where_no_call_can_finish(programs):
    left = {
        rank: [Collective(name, GROUPS[group], group) for group, name in calls if rank in GROUPS[group]]
        for rank, calls in enumerate(programs)
    }
    while views := [blocked(rank, calls[0]) for rank, calls in left.items() if calls]:
        heads = [view.waits_in for view in views]
        ready = next((call for call in heads if heads.count(call) == len(call.ranks)), None)
        assert is_deadlock(views) is (ready is None)
        if ready is None:
            break
        for rank in ready.ranks:
            left[rank].pop(0)


class Watched:
    """A watch over two nodes with one rank each."""

    def __init__(self, stall_s=300):
        self.watch, self.events = Watch(replace(make_job(Path("/sweep"), [], 3), stall_s=stall_s)), []

    def ask(self, **options):
        (look,) = {send.command for send in self.watch.look("ab", **options) if isinstance(send, Send)}
        return look

    def answer(self, node, look, view, quiet_s=0, is_running=True):
        self.watch.on_seen(node, Seen(look.number, (view,), quiet_s))
        effects = list(self.watch.conclude("ab", is_running=is_running))
        self.events += [effect.event for effect in effects if isinstance(effect, Publish)]
        return effects

    def round(self, views, quiet_s=0, other_quiet_s=None):
        look = self.ask()
        assert self.answer("a", look, views[0], quiet_s) == []
        effects = self.answer("b", look, views[1], quiet_s if other_quiet_s is None else other_quiet_s)
        assert isinstance(effects[-1], SetTimer)

    def stay_quiet(self, seconds):
        for quiet_s in range(0, seconds + 1, 5):
            self.round([busy(0), blocked(1, BARRIER)], quiet_s)

    @property
    def notices(self):
        return [event.text.splitlines()[0] for event in self.events if isinstance(event, Notice)]

    @property
    def stall(self):
        return [event.stall for event in self.events if isinstance(event, JobWatched)][-1]


def test_a_deadlock_needs_the_same_blocked_ranks_in_three_rounds():
    watched = Watched()
    for since in (1, 1, 2, 2):
        watched.round([blocked(0, BARRIER), blocked(1, REDUCE, since)])
        assert not watched.watch.deadlocked
    watched.round(views := [blocked(0, BARRIER), blocked(1, REDUCE, 2)])
    assert watched.watch.deadlocked == views


def test_a_stall_gets_one_notice_and_a_mark_until_the_job_goes_on():
    watched = Watched()
    watched.stay_quiet(295)
    assert (watched.notices, watched.stall) == ([], None)
    watched.stay_quiet(1000)
    place = "rank 1 waits for rank 0, which is at train.py:5"
    assert watched.notices == [f"Job 3 has shown no progress for 300 s, and is left running: {place}"]
    assert watched.stall == place and not watched.watch.deadlocked
    watched.round([busy(0), busy(1)], quiet_s=1005, other_quiet_s=2)  # any node's progress counts
    assert (watched.notices[1:], watched.stall) == (["Job 3 goes on."], None)


def test_a_pause_in_every_epoch_is_marked_each_time_and_only_a_far_longer_one_gets_a_second_notice():
    watched = Watched()
    for _ in range(3):
        watched.stay_quiet(400)
        assert watched.stall
    assert len(watched.notices) == 2
    watched.stay_quiet(900)
    assert len(watched.notices) == 3 and "for 800 s" in watched.notices[2]


def test_without_stall_s_there_is_no_notice():
    (watched := Watched(stall_s=None)).stay_quiet(1000)
    assert (watched.notices, watched.stall) == ([], None)


def test_a_request_is_answered_while_the_job_stops_and_when_a_node_leaves():
    watched = Watched()
    routine, asked = watched.ask(), watched.ask(is_on_request=True)
    assert asked.in_full and not routine.in_full
    watched.answer("a", routine, busy(0), is_running=False)
    watched.answer("a", asked, busy(0), quiet_s=7, is_running=False)
    (published,) = watched.watch.conclude("a", is_running=False)
    assert isinstance(published.event, StacksTaken)
    assert published.event.text.startswith("Job 3 last showed progress 7 s ago: rank 0 is at train.py:5\n")


def test_equal_ranks_are_grouped():
    everyone = replace(REDUCE, ranks=tuple(range(8)))
    views = [busy(rank) if rank == 2 else RankView(rank, at(7), waits_in=everyone) for rank in range(8)]
    assert whereabouts.summarize(views) == "ranks 0,1,3-7 wait for rank 2, which is at train.py:5"
    assert whereabouts.describe(views).splitlines() == [
        "Ranks 0,1,3-7 wait in all_reduce of [5] at train.py:7:",
        '  File "/lab/train.py", line 7, in main',
        "    step()",
        '  File "/torch/c10d.py", line 70, in call',
        "Rank 2 is at train.py:5:",
        '  File "/lab/train.py", line 5, in main',
        "    step()",
        '  File "/torch/c10d.py", line 70, in call',
    ]


@pytest.mark.parametrize(
    "views, summary",
    [
        ([busy(0), busy(1)], "ranks 0,1 are at train.py:5"),
        ([blocked(0, BARRIER), RankView(1, remark="is suspended")], "rank 0 waits for rank 1, which is suspended"),
        ([blocked(0, BARRIER), RankView(1)], "rank 0 waits for rank 1, which is not answering"),
        # Rank 2 is no member of the group, so nobody waits for it.
        ([blocked(0, BARRIER), busy(1), busy(2, 6)], "rank 0 waits for rank 1, which is at train.py:5"),
        (
            [blocked(0, replace(BARRIER, ranks=(0, 1, 2))), busy(1), busy(2)],
            "rank 0 waits for ranks 1,2, which are at train.py:5",
        ),
        (
            [blocked(0, TRIO := replace(REDUCE, ranks=(0, 1, 2))), replace(busy(1), pending={TRIO}), busy(2, 6)],
            "rank 0 waits for rank 2, which is at train.py:6",
        ),
        (
            [blocked(0, replace(BARRIER, group="2")), blocked(1, REDUCE)],
            "rank 0 waits in barrier in group 2 (ranks 0,1) at train.py:10; "
            "rank 1 waits in all_reduce of [5] at train.py:11",
        ),
        (
            [busy(rank, line=rank + 1) for rank in range(50)],
            "rank 0 is at train.py:1; rank 1 is at train.py:2; rank 2 is at train.py:3; and 47 more",
        ),
    ],
)
def test_the_summary_names_whom_the_others_wait_for(views, summary):
    assert whereabouts.summarize(views) == summary


def test_a_long_run_of_library_frames_is_shortened():
    stack = (Frame("/hydra/main.py", 1, "run"), at(5)[0], *(Frame("/lightning/loop.py", n, "fit") for n in range(30)))
    lines = whereabouts.describe([RankView(0, stack)]).splitlines()
    assert len(lines) == 9 and "25 more frames" in lines[4] and "line 29" in lines[-1] and "hydra" not in str(lines)


class Handle:
    def __init__(self):
        self.seen = []

    def wait(self, *_timeout):
        self.seen.append(waits.find_wait(sys._getframe(1), {"0": REDUCE}, {"0": waits.Group((0, 1), None)}))

    synchronize = wait


def test_only_a_wait_without_a_timeout_counts_as_waiting_for_a_collective():
    handle = Handle()
    for _ in range(100):  # Python rewrites the instructions of code that runs often
        handle.wait()
        handle.wait(5)
        handle.synchronize()
    assert [wait and wait.collective for wait in handle.seen] == [REDUCE, None, None] * 100


def test_looking_at_a_wait_keeps_none_of_the_scripts_objects_alive():
    class Finished:
        def wait(self):
            waits.find_wait(sys._getframe(1), {}, {})

    activations = Finished()
    reference = weakref.ref(activations)
    Finished().wait()
    del activations
    assert reference() is None


def test_a_native_wait_is_recognised_from_another_thread():
    lock, inside = threading.Lock(), threading.Event()
    handle = type("Native", (), {"wait": lock.acquire})()

    def wait_often():
        for last in [*[False] * 100, True]:
            if last:
                lock.acquire()
                inside.set()
            handle.wait()
            lock.release()

    (thread := threading.Thread(target=wait_often)).start()
    inside.wait()
    groups = {"0": waits.Group((0, 1), None)}
    try:
        wait_until(lambda: waits.find_wait(sys._current_frames()[thread.ident], {"0": REDUCE}, groups), timeout_s=10)
    finally:
        lock.release()
        thread.join()
