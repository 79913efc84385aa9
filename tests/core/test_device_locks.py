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
from harness import App, free_ports

HOLD = """
    devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    for name in devices * (os.environ["LOCAL_RANK"] == "0"):
        (HERE.parent / f"{os.environ.get('NODE', '')}-{name}").mkdir()  # fails if another job has it
    note(devices=devices)
    cfg.hold and wait_for("go")
    time.sleep(0.05)
    for name in devices * (os.environ["LOCAL_RANK"] == "0"):
        (HERE.parent / f"{os.environ.get('NODE', '')}-{name}").rmdir()
"""


@pytest.fixture
def sweeps(app):
    app.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    pair = []
    for name in "ab":
        (app.folder / name).mkdir()
        pair.append(App(app.folder / name).write(HOLD, config="{hold: false, x: 0}"))
        pair[-1].env = app.env
    return pair


def test_a_job_takes_the_free_device_or_says_who_holds_it_and_a_dead_sweep_holds_nothing(app, sweeps):
    first, second = sweeps
    holder = first.start("hold=true")
    assert first.wait_for_notes(1)[0]["devices"] == ["0"]
    second.run("x=0,1,2")
    assert second.facts("devices") == [["1"]] * 3 == [record["devices"] for record in second.records()]
    waiter = second.start(devices_per_rank=2)
    waiter.wait_for_output(f"device 0 is held by process {holder.process.pid} of user {getpass.getuser()}")
    (app.folder / "-0").rmdir()
    holder.process.kill()
    waiter.wait()


def test_locks_can_be_switched_off_and_other_allocations_have_other_cards(sweeps):
    first, second = sweeps
    holder = first.start("hold=true", devices_per_rank=2)
    first.wait_for_notes(1)
    second.write("pass").run(lock_devices=False)
    second.run(env={"DDP_JOB_NUM": "0"})  # as inside the holder's job
    second.run(env={"LSB_JOBID": "another"})
    first.touch("go")
    holder.wait()


def test_sweeps_that_need_several_devices_on_several_nodes_take_turns(sweeps):
    runs = []
    for number, sweep in enumerate(sweeps):
        meeting = {
            "PET_NNODES": "2",
            "PET_MASTER_ADDR": "localhost",
            "PET_MASTER_PORT": str(free_ports(20) + 10 * number),
        }
        for rank in "01":
            node = {"NODE": rank, "LSB_JOBID": sweep.env["LSB_JOBID"] + rank, "PET_NODE_RANK": rank}
            runs.append(sweep.start("x=range(6)", env=meeting | node, nproc_per_node=2))
    for run in runs:
        run.wait()
    assert [sweep.statuses() for sweep in sweeps] == [["done"] * 6] * 2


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
