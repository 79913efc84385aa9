"""The queue that the coordinator, the supervisors and the followers wait on."""

import contextlib
import queue
import signal
import sys
import time

import pytest

from ddp_launcher.system.inbox import Inbox
from ddp_launcher.system.threads import start_thread
from harness import DEADLINE_S


@pytest.mark.parametrize("timeout", [-1, 0, 1e-6, 2e-6])
def test_a_timeout_that_runs_out_at_once_still_ends_the_wait(timeout):
    inbox, timeouts = Inbox(), []

    def read():
        for number in range(30_000):
            inbox.put(number)
            inbox.get()
            try:
                inbox.get(timeout=timeout)
            except queue.Empty:
                timeouts.append(number)

    start_thread(read).join(DEADLINE_S)
    assert len(timeouts) == 30_000


def test_an_item_that_was_taken_does_not_cut_the_next_wait_short():
    inbox = Inbox()
    inbox.put("taken")
    assert (inbox.qsize(), inbox.get(timeout=0), inbox.qsize()) == (1, "taken", 0)
    start = time.monotonic()
    with pytest.raises(queue.Empty):
        inbox.get(timeout=0.05)
    assert time.monotonic() - start >= 0.04


def test_no_writer_fails_to_wake_the_reader():
    inbox, answers = Inbox(), [Inbox() for _ in range(4)]

    def write(writer):
        for number in range(2000):
            inbox.put((writer, number))
            answers[writer].get()

    for writer in range(4):
        start_thread(write, writer)
    numbers = [[] for _ in answers]
    for _ in range(8000):
        writer, number = inbox.get(timeout=DEADLINE_S)
        numbers[writer].append(number)
        answers[writer].put(None)
    assert numbers == [list(range(2000))] * 4


def test_a_signal_handler_may_write_between_any_two_lines_of_put_and_get():
    inbox, sent = Inbox(), []

    def handle(*_):
        sent.append(len(sent))
        inbox.put(sent[-1])

    def signal_at_each_line(frame, *_):
        if frame.f_globals["__name__"] == Inbox.__module__:
            signal.raise_signal(signal.SIGUSR1)
            return signal_at_each_line

    with contextlib.ExitStack() as undo:
        undo.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handle))
        undo.callback(sys.settrace, sys.gettrace())
        sys.settrace(signal_at_each_line)
        inbox.put("own")
        items = [inbox.get(timeout=0)]
    items += [inbox.get(timeout=0) for _ in range(inbox.qsize())]
    items.remove("own")
    assert items == sent and len(sent) > 5
