"""What GPUs do to jobs, acted out on the CPU. tests/unit/test_health.py has many more patterns of failures."""

import os
import signal

import psutil
import pytest

from harness import HYDRA_DDP, wait_until
from nvml import USE_CARD, add_cards

# Jobs on good cards go on only when card 3 has had its three, so the test does not depend on how long a job takes.
FULL_CARD = """
    note(card=os.environ["CUDA_VISIBLE_DEVICES"])
    if os.environ["CUDA_VISIBLE_DEVICES"] == "3":
        use_card(1)
        touch(f"failure{len(list(HERE.glob('failure*')))}")
        raise RuntimeError("CUDA out of memory")
    wait_for("failure2")
    return cfg.x
"""


def test_a_full_card_is_set_aside_and_named_and_all_jobs_get_done(app):
    (add_cards(app, 8) / f"3/pids/{os.getpid()}").write_text("9216")
    output = app.write(FULL_CARD, top=USE_CARD).run("+x=range(40)")
    assert app.values() == list(range(40)) and app.facts("card").count("3") == 3
    assert output.count("Setting aside device 3: jobs") == output.count("Setting aside") == 1
    me = psutil.Process()
    lines = f"  Devices: 3\n  Also on device 3: process {me.pid} ({me.name()}, of user {me.username()}), with 9.0 GB\n"
    assert output.count(f"{lines}  Log: ") == 3
    assert sorted(len(record["attempt_log"]) for record in app.records()) == [1] * 37 + [2] * 3


def test_a_full_card_costs_a_search_no_trial_and_its_callbacks_hear_each_jobs_real_end(app):
    add_cards(app, 4)
    app.file(
        "ends.py",
        """
        from hydra.experimental.callback import Callback
        class Ends(Callback):
            def on_job_end(self, config, job_return, **_):
                with open("ends.txt", "a") as file:
                    print(job_return.status.name, file=file)
        """,
    )
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=10", "hydra.sweeper.n_jobs=4", "+x=interval(0,1)"]
    app.write(FULL_CARD, top=USE_CARD).run(*search, "+hydra.callbacks.ends._target_=ends.Ends")
    assert app.statuses() == ["done"] * 10 and app.facts("card").count("3") == 3
    assert (app.folder / "ends.txt").read_text().split() == ["COMPLETED"] * 10


def test_a_job_whose_card_is_in_doubt_counts_as_unfinished_for_cancel_and_resume(app):
    task = """
        assert os.environ["CUDA_VISIBLE_DEVICES"] != "1" or JOB > 2 or (HERE / "go").exists(), wait_for("running")
        touch("running"); note(); wait_for("go")
        return cfg.x
    """
    search = ["hydra/sweeper=ddp_optuna", "hydra.sweeper.n_trials=4", "+x=interval(0,1)"]
    run = app.write(task).start(*search, devices="[0,1]", lock_devices=False)
    app.wait_for_notes(2)
    wait_until(lambda: app.statuses() == ["running", "waiting", "waiting", "running"], "two held jobs")
    app.spawn([*HYDRA_DDP, "cancel", app.sweep_dir, "1"]).wait()
    run.process.send_signal(signal.SIGINT)
    run.wait(130)
    assert app.statuses() == ["interrupted", "cancelled", "interrupted", "interrupted"]
    assert all(record["code"] for record in app.records())
    app.touch("go")
    app.spawn([*HYDRA_DDP, "resume", app.sweep_dir]).wait()
    assert app.statuses()[2] == "done"


def test_a_bug_that_fails_on_every_card_sets_none_aside(app):
    task = "touch(str(JOB)); wait_for(*(str(JOB // 4 * 4 + each) for each in range(4))); note(); 1 / 0"
    output = app.write(task).run("+x=range(16)", devices="[0,1,2,3]", code=1)
    assert "aside" not in output and app.statuses() == ["failed"] * 16 and len(app.notes()) == 16


def test_a_retry_prefers_another_card(app):
    app.write("note(card=os.environ['CUDA_VISIBLE_DEVICES']); assert ATTEMPT")
    app.run(devices="[0,1]", max_restarts=1)
    assert app.facts("card") == ["0", "1"]


def test_a_driver_that_hangs_does_not_hold_up_the_report(app):
    add_cards(app, 1)
    output = app.write("touch('cards/stuck'); 1 / 0").run(code=1)
    assert "raised ZeroDivisionError" in output and "Devices: 0" in output


@pytest.mark.matrix
def test_cudas_error_reaches_the_report_from_a_logged_or_returned_tensor(app):
    top = """
        from ddp_launcher import log_metrics
        class AfterFailedKernel(torch.Tensor):
            is_cuda = True
            def item(self):
                raise RuntimeError("CUDA error: an illegal memory access was encountered\\nSearch for cudaError")
            cpu = item
    """
    task = """
        loss = torch.ones(1 + (JOB == 2)).as_subclass(AfterFailedKernel)
        if JOB == 0:
            return {"loss": loss}
        log_metrics({"loss": loss})
    """
    app.write(task, top=top, torch=True).run("+x=0,1,2", code=1)
    returned, logged, too_long = (record["failure"] for record in app.records())
    assert returned == logged == "rank 0 raised RuntimeError: CUDA error: an illegal memory access was encountered"
    assert "of shape (2,). Use a number or a tensor with one element" in too_long


@pytest.mark.matrix
def test_the_report_of_a_watchdogs_abort_has_its_reason_and_the_other_ranks(app):
    top = """
        def load_data():
            touch("stuck"); time.sleep(1000)
    """
    task = """
        if RANK == 0:
            load_data()
        wait_for("stuck")
        reason = "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)"
        frames = "".join(f"frame #{n}: {'c10d::' * 100} + 0x{n:x} (in libtorch_cuda.so)\\n" for n in range(40))
        print(f"terminate called after throwing an instance\\n  what():  {reason}\\n{frames}", file=sys.stderr)
        os.abort()
    """
    app.write(task, top=top).run(nproc_per_node=2, code=1)
    report = (app.sweep_dir / "0/failure.txt").read_text()
    reason = "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)"
    assert report.startswith(f"Job 0 failed: rank 1 was killed by SIGABRT: {reason}\n")
    others = report.partition("The other ranks at that moment:")[2]
    assert "Rank 0 is at app.py:" in others and "in load_data" in others and "usually in another rank" in others
    assert "frame #" not in report


@pytest.mark.parametrize("is_typed", [True, False])
def test_the_pass_uses_no_card_outside_devices(app, is_typed):
    machine = add_cards(app, 6)
    config = "{}" if is_typed else "hydra: {launcher: {devices: [4, 5]}}"
    app.write("note()", top=f"{USE_CARD}\nuse_card()", config=config)
    run = app.spawn(app.run_command("", *["hydra.launcher.devices=[4,5]"] * is_typed)).wait(0 if is_typed else 1)
    if is_typed:
        assert {path.parent.parent.name for path in machine.glob("*/pids/*")} <= {"4", "5"} and app.notes()
    else:
        assert "or add 'hydra.launcher.devices=[4,5]' to the command" in run.output and not app.notes()


def test_devices_that_could_mean_two_things_are_refused_before_the_pass(app):
    command = app.write("pass", top="note()").run_command("", devices="[0]")
    assert "can mean" in app.spawn(command, {"CUDA_VISIBLE_DEVICES": "2,3"}).wait(1).output and not app.notes()


def test_a_pass_that_uses_one_of_the_configs_devices_goes_on(app):
    add_cards(app, 3)
    app.write("return 1", top=f"{USE_CARD}\nuse_card()", config="hydra: {launcher: {devices: [0, 1]}}")
    app.spawn(app.run_command("")).wait()
    assert app.values() == [1]


@pytest.mark.matrix
@pytest.mark.parametrize("first", ["dist.init_process_group('nccl')", "init_device_mesh('cuda', (1,))"])
def test_the_usual_start_of_a_gpu_script_needs_no_gpu_in_the_pass(app, first):
    guard = f"""
        if JOB < 0:
            from torch.distributed.device_mesh import init_device_mesh
            torch.cuda.device_count = lambda: 1
            if hasattr(torch, "accelerator"):
                torch.accelerator.set_device_index(0)
                assert torch.accelerator.current_device_index() == 0
            {first}
            group, mesh = dist.new_group(backend="nccl"), init_device_mesh("cuda", (1, 1))
            dist.all_reduce(torch.ones(1), group=group)
            note(seen=[dist.get_backend(), dist.get_backend(group), torch.cuda.current_device()])
    """
    app.spawn(app.write("pass", guard=guard, torch=True).run_command("")).wait()
    assert app.facts("seen") == [["nccl" if "nccl" in first else "gloo", "nccl", 0]]


def test_a_mesh_of_several_ranks_before_the_task_is_named_by_its_line(app):
    app.write("pass", guard="dist.device_mesh.init_device_mesh('cuda', (2,))", torch=True)
    output = app.spawn(app.run_command("--nproc-per-node 2")).wait(1).output
    line = next(n for n, text in enumerate(app.script.read_text().splitlines(), 1) if "device_mesh" in text)
    assert f"If app.py:{line} needs the other ranks or their GPUs, move it into that function." in output


@pytest.mark.matrix
def test_ranks_that_never_use_their_nccl_group_draw_the_warning(app):
    as_gloo = """
import torch.distributed.distributed_c10d as c10d
create, kept = c10d._new_process_group_helper, []  # freeing a gloo group can deadlock
def create_with_gloo(group_size, group_rank, global_ranks_in_group, backend, store, group_name, **options):
    kept.append(create(group_size, group_rank, global_ranks_in_group, "gloo", store, group_name, **options))
    return kept[-1]
c10d._new_process_group_helper = create_with_gloo
"""
    app.library("nccl_as_gloo", as_gloo)
    task = """
        dist.init_process_group("nccl")
        torch.optim.SGD([torch.ones(1)], lr=1)
        if cfg.is_used:
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
    """
    app.write(task, top="import nccl_as_gloo", torch=True)
    for is_used in (False, True):
        assert ("did not train in it" in app.run(f"+is_used={is_used}", nproc_per_node=2)) is not is_used
