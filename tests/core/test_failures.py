"""One bad job costs one job, and the report says why."""

import os
import subprocess

import pytest

from harness import wait_until

CAUSES = {
    "raises": ("raise ValueError('bad [red]value')", ["rank 1 raised ValueError: bad [red]value", 'app.py", line']),
    "bold": (r"raise ValueError('a \x1b[1mloud\x1b[0m word')", ["rank 1 raised ValueError: a loud word"]),
    "red": (r"os.write(2, b'\x1b[1;31mlast\x1b[m words\n'); os._exit(5)", ["exited with code 5", "last words"]),
    "exits": ("sys.exit(3)", ["rank 1 called sys.exit(3)"]),
    "vanishes": ("os._exit(4)", ["rank 1 exited with code 4"]),
    "killed": ("os.kill(os.getpid(), signal.SIGKILL)", ["rank 1 was killed by SIGKILL", "memory"]),
    "segfault": ("import ctypes; ctypes.string_at(0)", ["rank 1 was killed by SIGSEGV", "in string_at"]),
    "unpicklable": ("import threading; raise KeyError(threading.Lock())", ["rank 1 raised KeyError"]),
    "returns": ("return", ["rank 1 ended while rank 0 was waiting for it"]),
    "leaves": ("os._exit(0)", ["rank 1 ended while rank 0 was waiting for it"]),
    "destroys": ("dist.destroy_process_group(); time.sleep(0.3); 1 / 0", ["rank 1 raised ZeroDivisionError"]),
    "at_import": ("pass", ["rank 1 raised ImportError: at import"]),
    "never_joins": ("pass", ["rank 1 ended while rank 0 was waiting for it"]),
}


@pytest.mark.quick
@pytest.mark.matrix
def test_the_report_names_the_cause_and_not_its_consequences(app):
    branches = "".join(f"    if case == {name!r}: {code}\n" for name, (code, _) in CAUSES.items())
    app.write(
        "case = cfg.case if RANK == 1 else None\n"
        "if case == 'never_joins': return\n"
        "dist.init_process_group('gloo'); dist.barrier()\n"
        f"if case:\n{branches}"
        "dist.all_reduce(torch.ones(1))",
        top="if RANK == 1 and os.environ['CASE'] == 'at_import': raise ImportError('at import')",
        torch=True,
    )
    cases = f"+case={','.join(CAUSES)},fine"
    output = app.run(cases, "+hydra.job.env_set.CASE=${case}", nproc_per_node=2, n_jobs=3, code=1)
    for num, (name, (_, words)) in enumerate(CAUSES.items()):
        report = (app.sweep_dir / str(num) / "failure.txt").read_text()
        assert report.startswith(f"Job {num} (+case={name}) failed"), report
        assert all(word in report for word in [*words, f"Log: {app.sweep_dir}/{num}/console/rank1.log"]), report
        assert output.count(report) == 1 and "\x1b" not in report
    assert "Connection" not in output
    assert app.statuses() == ["failed"] * len(CAUSES) + ["done"]
    assert f"Failed: jobs 0-{len(CAUSES) - 1}." in output
    assert "bad [red]value" in (app.sweep_dir / "0/console/rank1.log").read_text()


def test_an_abort_in_gloo_keeps_its_reason_and_the_scripts_line(app):
    app.write("dist.init_process_group('gloo'); dist.all_reduce(torch.ones(1 + 99 * RANK))", torch=True)
    app.run(nproc_per_node=2, code=1)
    report = (app.sweep_dir / "0/failure.txt").read_text()
    assert all(text in report for text in ("SIGABRT", "gloo::EnforceNotMet", 'app.py", line', "uneven batches")), report
    assert "ddp_launcher/" not in report and "Extension modules" not in report


def test_rank_0_that_returns_early_is_the_cause(app):
    app.write("dist.barrier(); RANK == 1 and dist.barrier()", torch=True)
    assert "rank 0 ended while rank 1" in app.run(nproc_per_node=2, init_process_group=True, code=1)


def test_a_connection_error_of_the_users_own_is_the_cause(app):
    app.write("""
        if RANK == 1: return touch("left")
        wait_for("left"); time.sleep(0.2)
        raise RuntimeError("upload failed: Connection refused")
        """)
    assert "failed: rank 0 raised RuntimeError: upload failed" in app.run(nproc_per_node=2, code=1)


def test_sys_exit_0_is_success_and_os_exit_0_leaves_no_result(app):
    output = app.write("sys.exit(0) if JOB == 0 else os._exit(0)").run("+x=1,2", code=1)
    assert app.statuses() == ["done", "failed"]
    assert "left no result" in output


def test_a_failure_is_printed_while_its_peer_is_still_stopping(app):
    app.write(
        """
        if RANK == 0:
            signal.signal(signal.SIGTERM, signal.SIG_IGN); touch("ready"); wait_for("seen")
        else:
            wait_for("ready"); raise RuntimeError("early news")
        """
    )
    run = app.start(nproc_per_node=2, grace_s=100)
    run.wait_for_output("early news")
    assert app.statuses() == ["running"]
    app.touch("seen")
    run.wait(1)


def test_the_caller_gets_the_users_exception_with_a_short_traceback(app):
    output = app.write("raise Mine('why') from KeyError('cause')", top="class Mine(Exception): pass").run(code=1)
    report, _, last = output.partition("Job 0 failed")[2].partition("Error executing job")
    assert "raise Mine('why')" in report and "KeyError: 'cause'" in report
    assert "Mine: why" in last and "Traceback" not in last
    assert "ddp_launcher" not in report + last


def test_a_caller_that_catches_errors_gets_the_users_own_with_its_traceback_as_the_cause(app):
    guard = """
        run = main
        def main():
            try:
                run()
            except Mine as error:
                note(cause=str(error.__cause__))
    """
    app.write("raise Mine('why')", top="class Mine(Exception): pass", guard=guard).run(env={"HYDRA_FULL_ERROR": "1"})
    assert "raise Mine('why')" in app.facts("cause")[0]


def test_an_error_within_hydras_run_job(app):
    app.write("pass", top="import hydra.core.utils; hydra.core.utils.env_override = lambda _: 1 / 0")
    assert "rank 0 raised ZeroDivisionError" in app.run(timeout_s=20, code=1)


def test_a_dead_fork_server_is_replaced(app):
    app.write("note(); wait_for('killed')")
    run = app.start("+x=range(3)", n_jobs=1)
    app.wait_for_notes(1)
    (fork_server,) = app.processes("ddp-forkserver")
    fork_server.kill()
    app.touch("killed")
    run.wait()
    assert app.statuses() == ["done"] * 3


def test_a_dead_supervisor_costs_one_job(app):
    app.write("import subprocess; subprocess.Popen(['sleep', '3000']); note(); JOB or wait_for('never')")
    run = app.start("+x=1,2", n_jobs=1)
    app.wait_for_notes(1)
    (supervisor,) = app.processes("ddp-supervisor")
    supervisor.kill()
    assert "watched its ranks was killed" in run.wait(1).output
    assert app.statuses() == ["failed", "done"]


def test_a_full_disk(app):
    app.sweep_dir.mkdir()
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("needs a mount namespace for a small file system")
    app.write(
        """
        if JOB == 1:
            with open(HERE / "sweep/filler", "wb", buffering=0) as file:
                while True: file.write(b"x" * 4096)
        print("words")
        return JOB
        """
    )
    script = 'mount -t tmpfs -o size=512k none "$0" && exec "$@"'
    command = ["unshare", "-rm", "sh", "-c", script, app.sweep_dir, *app.command("+x=range(3)", n_jobs=1)]
    output = app.spawn(command).wait(1).output
    assert "Job 1 (+x=1) failed: rank 0 raised OSError: [Errno 28] No space left" in output
    assert "Cannot record jobs" in output
    assert "3 jobs: 1 done, 2 failed" in output


@pytest.mark.parametrize("how", ["reader gone", "never open"])
def test_a_closed_stdout(app, how):
    app.write("print('words' * 100000); return JOB")
    command = app.command("+x=range(3)")
    if how == "reader gone":
        read_end, write_end = os.pipe()
        os.close(read_end)
        run = app.spawn(command, stdout=write_end)
        os.close(write_end)
    else:
        run = app.spawn(["sh", "-c", 'exec "$@" >&-', "sh", *command])
    assert "Error" not in run.wait().output
    assert app.values() == [0, 1, 2]


def test_a_job_over_its_time_dumps_its_stacks(app):
    app.write("JOB == 0 and stuck_here()", top="def stuck_here(): time.sleep(3000)", config="limit: 1")
    output = app.run("limit=2,100", nproc_per_node=2, timeout_s="${limit}", code=1)
    assert "failed: ran longer than hydra.launcher.timeout_s=2" in output
    assert all("in stuck_here" in (app.sweep_dir / f"0/console/rank{rank}.log").read_text() for rank in (0, 1))
    assert app.statuses() == ["failed", "done"]


def test_restarts_get_fresh_ranks_and_keep_earlier_logs(app):
    app.write(
        """
        dist.init_process_group("gloo")
        print(f"printed {ATTEMPT}"); log.info(f"logged {ATTEMPT}"); note()
        dist.barrier()
        assert RANK == 0 or (JOB == 0 and ATTEMPT == 2), f"attempt {ATTEMPT}"
        dist.barrier()
        return ATTEMPT
        """,
        torch=True,
    ).run("+x=1,2", nproc_per_node=2, max_restarts=2, code=1)
    assert [(r["status"], r["attempts"], r["value"]) for r in app.records()] == [("done", 3, 2), ("failed", 3, None)]
    assert len(set(app.facts("pid"))) == 12
    folder = app.sweep_dir / "0"
    assert "printed 0" in (folder / "console/rank1.log").read_text()
    assert "printed 1" in (folder / "console/rank1.restart1.log").read_text()
    assert (folder / "app.log").read_text().count("logged") == 3
    assert (folder / "console/earlier_failures.txt").read_text().count("failed: rank 1") == 2
    assert not (folder / "failure.txt").exists()


@pytest.mark.parametrize("batches", [[], ["hydra.sweeper.max_batch_size=2"]])
@pytest.mark.parametrize(
    "policy, code, ran", [("continue", 1, [0, 1, 2, 3]), ("stop", 1, [0, 1]), ("ignore", 0, [0, 1, 2, 3])]
)
def test_on_failure(app, policy, code, ran, batches):
    output = app.write("note(); assert JOB != 1").run("+x=range(4)", *batches, on_failure=policy, n_jobs=1, code=code)
    assert app.facts("job") == ran
    assert app.statuses()[: len(ran)] == ["done", "failed", "done", "done"][: len(ran)]
    assert "Failed: job 1." in output


def test_stop_lets_running_jobs_finish(app):
    app.write("touch(str(JOB)); wait_for('0', '1'); assert JOB != 0; wait_for('sweep/0/failure.txt')")
    output = app.run("+x=range(3)", on_failure="stop", n_jobs=2, code=1)
    assert "1 done, 1 failed, 1 not run" in output


def test_a_jobs_children_end_with_it(app):
    app.write(
        """
        import subprocess
        if JOB == 0:
            subprocess.run(["sh", "-c", "trap '' TERM; sleep 3000 &"], start_new_session=True)
        else:
            note(); wait_for("looked")
        """
    )
    run = app.start("+x=1,2", n_jobs=1)
    wait_until(app.notes)
    assert not app.processes("sleep")
    app.touch("looked")
    run.wait()
