"""Messages arrive whole, also when a signal handler sends or raises in the middle of one."""

import contextlib
import select
import signal
import threading

import pytest

from ddp_launcher.system.channel import Channel

LARGE = b"x" * 5_000_000  # more than the socket holds, so its sender has to wait for the reader


@pytest.mark.parametrize("raises", [False, True])
def test_a_signal_handler_in_the_middle_of_a_message(raises):
    ours, theirs = Channel.pair()
    received, is_handling = [], threading.Event()

    def handler(*_):
        is_handling.set()
        ours.send("from the handler")
        if raises:
            raise InterruptedSend

    def interrupt_and_read():
        select.select([theirs], [], [], 60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        is_handling.wait(60)
        received.extend(theirs)

    before = signal.signal(signal.SIGUSR1, handler)
    reader = threading.Thread(target=interrupt_and_read)
    reader.start()
    try:
        with contextlib.suppress(InterruptedSend):
            ours.send(LARGE)
        ours.send("after")
    finally:
        ours.close()
        reader.join()
        theirs.close()
        signal.signal(signal.SIGUSR1, before)
    assert received == ["from the handler", *[LARGE] * (not raises), "after"]


class InterruptedSend(BaseException):
    pass
