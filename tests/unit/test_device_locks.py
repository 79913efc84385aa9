"""Sweeps that share one machine's made-up GPUs."""

import contextlib
import getpass
import os
import socket
import threading
import uuid

import pytest

from ddp_launcher.node import device_locks
from ddp_launcher.node.device_locks import DeviceLocks
from ddp_launcher.node.fork_server.pool import Cancelled


def hold(locks, held, planned, **options):
    options = {"is_fixed": False, "stopped": threading.Event(), "on_wait": print, **options}
    return held.enter_context(locks.holding(planned, **options))


def test_a_device_that_another_program_uses_comes_last(monkeypatch):
    monkeypatch.setattr(device_locks, "used_by_others", lambda names, environ: {"0"})
    locks = DeviceLocks(("0", "1"), 1, {"LSB_JOBID": uuid.uuid4().hex})
    with contextlib.ExitStack() as held:
        assert [hold(locks, held, ["0"]), hold(locks, held, ["1"])] == [("1",), ("0",)]


def test_the_holder_is_named_however_often_others_have_tried_its_device():
    environ = {"LSB_JOBID": uuid.uuid4().hex}
    busy, other = (DeviceLocks(("0", "1"), 1, environ) for _ in range(2))
    reasons, stopped = [], threading.Event()
    stopped.set()
    with contextlib.ExitStack() as held:
        hold(busy, held, ["0"])
        for _ in range(socket.SOMAXCONN + 2):
            with pytest.raises(Cancelled):
                hold(other, held, ["0"], is_fixed=True, stopped=stopped, on_wait=reasons.append)
    assert set(reasons) == {f"device 0 is held by process {os.getpid()} of user {getpass.getuser()}"}


def test_a_sweep_that_waits_gets_its_turn_between_the_holders_jobs(monkeypatch):
    monkeypatch.setattr(device_locks, "_GIVE_WAY_S", 1000)
    environ, stopped = {"LSB_JOBID": uuid.uuid4().hex}, threading.Event()
    stopped.set()  # so each call tries once
    busy, waiting = (DeviceLocks(("0",), 1, environ) for _ in range(2))

    def gets_device(locks):
        with contextlib.suppress(Cancelled), contextlib.ExitStack() as held:
            return bool(hold(locks, held, ["0"], stopped=stopped))
        return False

    assert gets_device(busy) and gets_device(busy)
    for _ in range(2):  # the question has to be asked again of each new lock
        busy._given_way_until.clear()
        with contextlib.ExitStack() as held:
            hold(busy, held, ["0"])
            assert not gets_device(waiting)
        assert not gets_device(busy) and gets_device(waiting)
