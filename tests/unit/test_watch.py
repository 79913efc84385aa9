"""What the coordinator makes of its looks into the ranks: stalls, deadlocks, and the words for them."""

import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddp_launcher import whereabouts
from ddp_launcher.compat.torch import waits
from ddp_launcher.compat.torch.group_hooks import DEFAULT_TIMEOUT, Group
from ddp_launcher.compat.torch.recorder import Entry
from ddp_launcher.coordinator.deadlock import is_deadlock
from ddp_launcher.coordinator.effects import Publish, Send, SetTimer
from ddp_launcher.coordinator.events import JobWatched, Notice, StacksTaken
from ddp_launcher.coordinator.watch import Watch
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.watch import Collective, Frame, RankView, Seen
from fake_sweep import make_job

BARRIER = Collective("barrier", (0, 1), "0", number=9)
REDUCE = Collective("all_reduce", (0, 1), "0", "of [5]", number=9)


def at(line):
    return (Frame("/lab/train.py", line, "main", "step()", is_users=True), Frame("/torch/c10d.py", 70, "call"))


def blocked(rank, collective):
    return RankView(rank, at(10 + rank), waits_in=collective, is_blocked=True, pending=(collective,))


def busy(rank, line=5):
    return RankView(rank, at(line))


@pytest.mark.parametrize(
    "first, second, is_proven",
    [
        (BARRIER, REDUCE, True),
        (replace(REDUCE, peer="from rank 0"), replace(REDUCE, peer="from rank 1"), True),
        (REDUCE, REDUCE, False),  # it may only be slow
        (REDUCE, replace(REDUCE, sizes="of [5, 1]"), False),
        (REDUCE, replace(REDUCE, peer="from rank 1"), False),  # one rank's argument is not known
        (REDUCE, replace(BARRIER, number=10), False),  # rank 0's hook for call 9 still runs on a thread of gloo's
        (REDUCE, replace(BARRIER, group="1"), False),  # another thread of either rank may make the missing call
    ],
)
def test_only_different_calls_with_one_number_in_one_group_prove_a_deadlock(first, second, is_proven):
    assert is_deadlock([blocked(0, first), blocked(1, second)]) is is_proven


def test_different_calls_prove_nothing_until_a_main_thread_is_blocked_in_one():
    started = replace(busy(1), pending=(REDUCE,))
    assert is_deadlock([blocked(0, BARRIER), started])
    assert not is_deadlock([replace(blocked(0, BARRIER), is_blocked=False), started])


def test_a_member_that_has_not_come_to_the_group_yet_is_not_cut_short():
    barrier, reduce = (replace(call, ranks=(0, 1, 2)) for call in (BARRIER, REDUCE))
    assert not is_deadlock([blocked(0, barrier), blocked(1, reduce), busy(2)])
    assert is_deadlock([blocked(0, barrier), blocked(1, reduce), blocked(2, barrier)])
    assert not is_deadlock([])


GROUPS = {"0": (0, 1, 2), "1": (0, 1), "2": (1, 2)}
CALLS = st.lists(st.tuples(st.sampled_from(list(GROUPS)), st.sampled_from(["barrier", "all_reduce"])), max_size=8)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(CALLS, st.data())
def test_ranks_that_agree_on_each_groups_calls_are_in_no_deadlock_wherever_they_stand(program, data):
    views = []
    for rank in range(3):
        own = [
            Collective(name, GROUPS[group], group, number=[each for each, _ in program[: index + 1]].count(group))
            for index, (group, name) in enumerate(program)
            if rank in GROUPS[group]
        ]
        views += [blocked(rank, data.draw(st.sampled_from(own)))] if own else []
    assert not is_deadlock(views)


class Watched:
    """A watch over two nodes with one rank each."""

    def __init__(self, stall_s=300, **settings):
        self.watch, self.events = Watch(replace(make_job(Path("/sweep"), [], 3), stall_s=stall_s, **settings)), []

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


def test_a_deadlock_is_ended_once_the_job_has_been_quiet_for_ten_seconds():
    watched, views = Watched(), [blocked(0, BARRIER), blocked(1, REDUCE)]
    watched.round(views, quiet_s=10, other_quiet_s=5)
    assert not watched.watch.hang
    watched.round(views, quiet_s=10)
    failure, reason = watched.watch.hang
    assert reason is StopReason.DEADLOCK and failure.summary.startswith("deadlock: rank 0 waits in barrier")


def test_on_stall_fail_ends_the_job_in_place_of_the_notice():
    watched = Watched(fails_on_stall=True)
    for _ in range(2):
        watched.stay_quiet(295)
        assert not watched.watch.hang
    watched.round([busy(0), blocked(1, BARRIER)], quiet_s=300)
    failure, reason = watched.watch.hang
    place = "rank 1 waits for rank 0, which is at train.py:5"
    assert (failure.summary, reason) == (f"no progress for hydra.launcher.stall_s=300: {place}", StopReason.STALL)
    assert "Rank 1 waits in barrier at train.py:11:" in failure.detail and "on_stall=fail" in failure.hint
    assert watched.notices == []


def test_time_in_which_the_sweep_was_suspended_fails_no_job():
    watched = Watched(fails_on_stall=True)
    watched.stay_quiet(100)
    for quiet_s in range(5000, 5200, 5):
        assert not watched.watch.hang
        watched.round([busy(0), busy(1)], quiet_s)
    assert watched.watch.hang


def test_a_stall_gets_one_notice_and_a_mark_until_the_job_goes_on():
    watched = Watched()
    watched.stay_quiet(295)
    assert (watched.notices, watched.stall) == ([], None)
    watched.stay_quiet(1000)
    place = "rank 1 waits for rank 0, which is at train.py:5"
    assert watched.notices == [f"Job 3 has shown no progress for 300 s, and is left running: {place}"]
    assert watched.stall == place and not watched.watch.hang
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
            [blocked(0, TRIO := replace(REDUCE, ranks=(0, 1, 2))), replace(busy(1), pending=(TRIO,)), busy(2, 6)],
            "rank 0 waits for rank 2, which is at train.py:6",
        ),
        (
            [blocked(0, replace(BARRIER, group="2")), blocked(1, REDUCE)],
            "rank 0 waits in barrier in group 2 (ranks 0,1) at train.py:10; "
            "rank 1 waits in all_reduce of [5] at train.py:11",
        ),
        (
            [replace(busy(0), pending=(REDUCE,)), busy(1)],
            "rank 0 is at train.py:5 with an unfinished all_reduce of [5]; rank 1 is at train.py:5",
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


def test_an_unfinished_call_of_a_destroyed_group_is_not_taken_for_one_of_its_successor():
    entries = [Entry("all_reduce", "0", 1, [[5]], entered_at_ns=1), Entry("barrier", "0", 9, [], entered_at_ns=3)]
    assert waits.unfinished_by_group(entries, {"0": Group((0, 1), DEFAULT_TIMEOUT, formed_at_ns=2)}) == {"0": [BARRIER]}


def test_looking_at_a_wait_keeps_none_of_the_scripts_objects_alive():
    class Handle:
        def wait(self):
            waits.find_call(sys._getframe(1), {}, {})
            waits.is_blocking_collective(sys._getframe(1))

    activations = Handle()
    reference = weakref.ref(activations)
    Handle().wait()
    del activations
    assert reference() is None
