"""Where a rank leaves a pruned job, and which connections it closes."""

import socket
import struct
import sys
import threading
import types

import pytest

from ddp_launcher.compat.torch.group_hooks import GroupHooks
from ddp_launcher.lifecycle import StopReason
from ddp_launcher.protocol.node import ContinueTrial, Stop
from ddp_launcher.rank.listener import Listener
from ddp_launcher.rank.metrics.pruning import JobPruned, Pruning, time_to_leave_s
from ddp_launcher.system.channel import Channel
from harness import wait_until


@pytest.fixture
def link():
    supervisor, ranks_end = Channel.pair()
    listener = Listener(ranks_end)
    yield supervisor, listener
    listener.start()
    supervisor.close()
    listener.wait_until(lambda: False)
    ranks_end.close()


def test_a_lagging_rank_leaves_at_the_call_that_rank_0_left_at_and_only_once(link):
    supervisor, listener = link
    pruning = Pruning(1, listener, print, disconnect=print)
    supervisor.send(ContinueTrial(2))
    supervisor.send(Stop(StopReason.PRUNE, 0, question=3))
    threads = threading.enumerate()
    assert listener.wait_until(lambda: listener.stop)
    assert set(threading.enumerate()) <= set(threads)
    with pytest.raises(JobPruned):
        try:
            while True:
                pruning.leave_if_due()  # a call with other metrics
                pruning.wait_for_answer(question := pruning.next_question())
                pruning.leave_if_due()
        finally:
            pruning.leave_if_due()
            has_cleaned_up = True
    assert (question, has_cleaned_up) == (3, True)
    with pytest.raises(JobPruned):  # the script has swallowed the exception, and trains on
        pruning.leave_if_due()


def test_another_stop_ends_the_wait_for_the_pruner_and_raises_nothing(link):
    supervisor, listener = link
    pruning = Pruning(0, listener, print, disconnect=print)
    supervisor.send(Stop(StopReason.CANCEL, 30))
    pruning.wait_for_answer(pruning.next_question())
    pruning.leave_if_due()
    assert not pruning.is_pruned(None)


@pytest.mark.parametrize(
    "pruned_at, asked, seconds", [(3, 2, 15), (3, 1, 15), (1, 0, 5), (0, 0, 5), (0, 4, 5), (3, 0, 1), (3, 4, 1)]
)
def test_a_rank_is_waited_for_as_long_as_it_may_still_come_to_the_call(pruned_at, asked, seconds):
    assert time_to_leave_s(Stop(StopReason.PRUNE, 30, question=pruned_at), asked) == seconds
    assert time_to_leave_s(Stop(StopReason.PRUNE, 1, question=pruned_at), asked) == 0.5


def form_group(hooks, monkeypatch, backend, create, **names):
    """With a stand-in for torch, whose CUDA is not initialised yet."""
    c10d = types.SimpleNamespace(
        destroy_process_group=list, _new_process_group_helper=lambda *_: (create(), None), **names
    )
    torch = types.SimpleNamespace(cuda=types.SimpleNamespace(is_initialized=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", c10d)
    hooks.patch(types.SimpleNamespace(is_available=lambda: True, distributed_c10d=c10d))
    c10d._new_process_group_helper(2, 1, [], backend)
    return torch


@pytest.mark.parametrize("backend", ["nccl", "undefined", "cpu:gloo,cuda:nccl"])
def test_an_nccl_group_that_forms_before_cuda_is_initialised_is_aborted(link, monkeypatch, backend):
    supervisor, listener = link
    hooks, aborts = GroupHooks(on_formed=listener.start), []
    Pruning(1, listener, print, hooks.disconnect)
    torch = form_group(hooks, monkeypatch, backend, object, _abort_process_group=lambda: aborts.append(backend))
    torch.cuda.is_initialized = lambda: True
    supervisor.send(Stop(StopReason.PRUNE, 0, question=1))
    assert wait_until(lambda: aborts) == [backend]


def test_only_the_groups_connections_are_closed(monkeypatch):
    pairs = {}

    def connect(name, receive_timeout_s):
        pairs[name] = socket.socketpair()
        pairs[name][0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", receive_timeout_s, 0))

    def is_closed(name):
        with pairs[name][0], pairs[name][1] as other_end:
            other_end.setblocking(False)
            try:
                return other_end.recv(1) == b""
            except BlockingIOError:
                return False

    hooks = GroupHooks()
    connect("before", 9)
    form_group(hooks, monkeypatch, "gloo", lambda: (connect("gloo", 1800), connect("another thread's", 0)))
    connect("after", 9)
    hooks.disconnect()
    assert list(filter(is_closed, pairs)) == ["gloo"]
