"""Sweeps that share one machine's made-up GPUs."""

import getpass

import pytest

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


def test_a_job_for_all_devices_goes_before_another_sweeps_next_small_jobs(sweeps):
    small, large = sweeps
    small.write(HOLD.replace('cfg.hold and wait_for("go")', 'JOB < 2 and wait_for(f"go{JOB}")'), config="x: 0")
    first = small.start("x=range(5)")
    small.wait_for_notes(2)
    second = large.start(devices_per_rank=2)
    second.wait_for_output("waits for its turn")
    small.touch("go0")
    first.wait_for_output(f"goes first to process {second.process.pid}")
    small.touch("go1")
    first.wait(), second.wait()
    assert large.notes()[0]["time"] < min(note["time"] for note in small.notes()[2:])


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
