"""Seeing into real ranks. tests/hangs has many more kinds of hang, and healthy jobs that look like them."""

import signal

import psutil
import pytest

from harness import BOTH_PATHS, HYDRA_DDP, has_gloo_recorder, wait_until


def ask(app, *words, code=0):
    return app.spawn([*HYDRA_DDP, words[0], app.sweep_dir, *words[1:]]).wait(code).output


def line_of(app, text):
    (number,) = (number for number, line in enumerate(app.script.read_text().splitlines(), 1) if text in line)
    return f"app.py:{number}"


@BOTH_PATHS
@pytest.mark.matrix
def test_stacks_shows_ranks_that_run_hold_the_gil_or_are_suspended_and_a_cancel_logs_them(app, start_method):
    top = """
        import ctypes
        def spin():
            while True: pass
        def hold_the_gil():
            note(); ctypes.PyDLL(None).sleep(1000); note(woke=True)
        def nap():
            time.sleep(1000)
    """
    app.write("if RANK != 1: note()\n[spin, hold_the_gil, nap][RANK]()", top=top)
    run = app.start("+x=0,1", nproc_per_node=3, n_jobs=1, start_method=start_method, grace_s=1)
    sleeper = psutil.Process(app.wait_for_notes(3)[2]["pid"])
    expected = [
        f"Rank 0 is at {line_of(app, 'while True')}:",
        f"Rank 1 holds the GIL at {line_of(app, 'PyDLL')}:",
        f"Rank 2 is at {line_of(app, 'time.sleep(1000)')}:",
    ]
    app.script.write_text("# edited\n")
    wait_until(lambda: all(map(ask(app, "stacks").__contains__, expected)), "the three stacks")
    sleeper.send_signal(signal.SIGSTOP)
    shown = ask(app, "stacks", "0", "1")
    sleeper.send_signal(signal.SIGCONT)
    assert "Rank 2 is suspended" in shown and "    while True: pass\n" in shown
    assert "Job 1 is not running: its status is waiting." in shown
    assert "has no job 7" in ask(app, "stacks", "7", code=1)

    logs = [app.sweep_dir / f"0/console/rank{rank}.log" for rank in range(3)]
    sizes = [log.stat().st_size for log in logs]
    ask(app, "cancel")
    run.wait(None)
    assert all(text in log.read_text()[size:] for text, log, size in zip(expected, logs, sizes, strict=True))
    assert not app.notes("woke"), "looking must not cut a native call short"
    assert "No job of the sweep" in ask(app, "stacks", code=1)


def test_a_rank_that_hangs_in_an_import_draws_the_notice(app):
    app.write("pass", top="if RANK == 0: wait_for('go')")
    run = app.start(stall_s=1, preload="[]")
    run.wait_for_output("rank 0 is loading the script")
    app.touch("go")
    run.wait()


@pytest.mark.skipif(not has_gloo_recorder(), reason="this torch has no flight recorder for gloo")
def test_a_slow_job_is_marked_and_a_deadlock_fails_and_frees_its_devices(app):
    """Job 0 deadlocks, with a handler for SIGTERM that cannot run inside a collective. Job 1 waits for its devices."""
    task = """
        signal.signal(signal.SIGTERM, lambda *_: note(handled=True))
        dist.init_process_group("gloo")
        if JOB == 0 and RANK == 0:
            dist.all_reduce(torch.ones(3))
        if JOB == 1 and RANK == 0:
            ddp_launcher.log_metrics({"loss": 1.0}, step=7)
            wait_for("go")
        dist.barrier()  # for all
        while not (HERE / "end").exists():
            print(end=".", flush=True); time.sleep(0.1)
    """
    app.write(task, top="import ddp_launcher", torch=True)
    devices = {"CUDA_VISIBLE_DEVICES": "0,1"}
    run = app.start("+x=0,1", nproc_per_node=2, stall_s=2, grace_s=1000, env=devices)

    mark = "rank 1 waits for rank 0, which is at app.py:"
    wait_until(lambda: any(mark in (record["stall"] or "") for record in app.records()[1:]), "job 1's mark")
    failed, slow = app.records()
    assert slow["step"] == 7 and slow["started_at"] < slow["progress_at"] and failed["stall"] is None
    assert failed["failure"] == (
        f"deadlock: rank 0 waits in all_reduce of [3] at {line_of(app, 'all_reduce')}; "
        f"rank 1 waits in barrier at {line_of(app, '# for all')}"
    )
    app.touch("go")
    wait_until(lambda: not app.records()[1]["stall"], "the mark to go")
    app.touch("end")
    output = run.wait(1).output
    assert app.statuses() == ["failed", "done"] and len(app.notes("handled")) == 2
    assert "Job 1 (+x=1) has shown no progress" in output and "While job 0 was stopping" not in output


def test_on_stall_fail_ends_a_stalled_job_and_the_failure_policy_applies(app):
    """Job 0 hangs in its first attempt, and job 1 in both. A handler for SIGTERM cannot run inside `recv`."""
    task = """
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.init_process_group("gloo")
        if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) <= JOB:
            dist.recv(torch.ones(1), 1 - RANK)
    """
    app.write(task, torch=True)
    policy = {"max_restarts": 1, "on_failure": "stop"}
    output = app.run("+x=0,1,2", nproc_per_node=2, n_jobs=1, stall_s=5, on_stall="fail", grace_s=1, code=1, **policy)
    assert [(each["status"], each["attempts"]) for each in app.records()] == [
        ("done", 2),
        ("failed", 2),
        ("waiting", 0),
    ]
    places = (f"rank {rank} waits in recv from rank {1 - rank} at {line_of(app, 'dist.recv')}" for rank in (0, 1))
    assert app.records()[1]["failure"] == f"no progress for hydra.launcher.stall_s=5: {'; '.join(places)}"
    report = (app.sweep_dir / "1/failure.txt").read_text()
    assert "dist.recv(torch.ones(1), 1 - RANK)" in report and "hydra.launcher.on_stall=fail" in report
    assert "left running" not in output


def test_on_nccl_a_job_is_ended_for_a_stall_but_not_while_it_prints(app):
    """A stand-in for NCCL's counters shows an unfinished call all along."""
    task = """
        dist.init_process_group("cpu:gloo")
        torch.cuda.is_initialized = lambda: True
        counters = {"last_enqueued_collective": "10", "last_completed_collective": "9"}
        torch._C._distributed_c10d._dump_nccl_trace_json = lambda _: json.dumps({"pg_status": {"0": counters}})
        while JOB == 0 and not (HERE / "end").exists():
            print("step"); time.sleep(0.1)
        if JOB == 1:
            while not (HERE / "hang").exists():
                print("step"); time.sleep(0.1)
            time.sleep(1000)
    """
    app.write(task, top="import json", torch=True)
    run = app.start("+x=0,1", nproc_per_node=2, n_jobs=2, stall_s=5, on_stall="fail")
    for job in (0, 1):
        log = app.sweep_dir / f"{job}/console/rank0.log"
        wait_until(lambda log=log: log.exists() and log.read_text().count("step") > 30, "both jobs to train")
    app.touch("hang")
    run.wait_for_output(f"stall_s=5: ranks 0,1 wait in an NCCL collective at {line_of(app, 'sleep(1000)')}")
    app.touch("end")
    run.wait(1)
    assert app.statuses() == ["done", "failed"]


def test_a_hang_at_exit_names_the_thread_that_holds_it_up(app):
    app.write("threading.Thread(target=lambda: wait_for('go')).start()", top="import threading")
    run = app.start(stall_s=1)
    run.wait_for_output("rank 0 waits for its other threads to end")
    app.touch("go")
    assert "Another thread of rank 0:" in run.wait().output


def test_a_rank_that_cannot_be_read_still_hears_its_supervisor(app):
    app.write("sys._current_frames = None; note(); wait_for('go')")
    run = app.start()
    app.wait_for_notes(1)
    assert all("Rank 0 is unreadable (TypeError)" in ask(app, "stacks") for _ in range(2))
    app.touch("go")
    run.wait()


def test_on_nccl_the_notice_blames_only_the_rank_that_has_made_no_call(app):
    """A stand-in for NCCL: rank 0 has an unfinished `send`, and rank 1 is inside its group's first call."""
    task = """
        dist.init_process_group("cpu:gloo")
        torch.cuda.is_initialized = lambda: True
        counters = {"last_enqueued_collective": "2" if RANK == 0 else "9", "last_completed_collective": "9"}
        torch._C._distributed_c10d._dump_nccl_trace_json = lambda _: json.dumps({"pg_status": {"0": counters}})
        if RANK == 1:
            dist.ProcessGroup.allreduce = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(("pause", libc))
            dist.all_reduce(torch.ones(1))
        time.sleep(1000)
    """
    app.write(task, top="import ctypes, json; libc = ctypes.CDLL(None)", torch=True)
    run = app.start(nproc_per_node=3, stall_s=1)
    wait_until(lambda: any("ranks 0,1 wait for rank 2," in (each["stall"] or "") for each in app.records()), "the mark")
    shown = ask(app, "stacks")
    assert "Rank 0 waits in an NCCL collective" in shown and "Rank 1 waits in all_reduce" in shown
    ask(app, "cancel")
    run.wait(None)
