"""Nothing outside the launcher, and no fault inside it, leaves a sweep waiting."""

import os
import resource
import signal
import subprocess
import time

import psutil
import pytest

from ddp_launcher.report import console
from harness import most_at_once, wait_until

HELPERS = pytest.mark.parametrize("helper", ["ddp-forkserver", "ddp-supervisor"])


@pytest.fixture
def stalled():
    """Options that send a launcher's output into a pipe that nobody reads."""
    read_end, write_end = os.pipe()
    yield {"stdout": write_end, "stderr": write_end}
    os.close(read_end)
    os.close(write_end)


def test_jobs_run_in_parallel_where_joblib_gets_no_semaphore(app):
    app.write("touch(str(JOB)); wait_for('0', '1'); note(threads=os.environ['OMP_NUM_THREADS'])")
    assert "serial" not in app.run("+x=0,1", n_jobs=2, env={"JOBLIB_MULTIPROCESSING": "0"})
    app.forget_notes()
    app.run(env={"JOBLIB_MULTIPROCESSING": "0"})
    app.run()
    without_semaphore, usual = app.facts("threads")
    assert without_semaphore == usual


def test_a_stalled_reader_holds_up_no_job_and_no_signal(app, stalled):
    app.write("for step in range(20000): print('step', step)\nJOB < 3 or wait_for('never')")
    run = app.spawn(app.command("+x=range(4)", n_jobs=2), **stalled)
    wait_until(lambda: app.statuses() == ["done"] * 3 + ["running"])
    assert len((app.sweep_dir / "2/console/rank0.log").read_text().splitlines()) == 20000
    run.process.terminate()
    run.wait(143)


def test_a_stalled_reader_does_not_keep_a_finished_sweep_from_exiting(app, stalled):
    app.write("print('x' * 200_000); 1 / 0", guard=f"import {console.__name__} as c; c._STALLED_S = 0.5")
    app.spawn(app.command(), **stalled).wait(1)
    assert "ZeroDivisionError" in app.records()[0]["failure"]


def test_a_stalled_reader_costs_bounded_memory_and_is_told_of_the_gap(app):
    app.write(
        "for _ in range(5000): print('x' * 999)", guard=f"import {console.__name__} as c; c._MOST_BACKLOG = 300_000"
    )
    run = app.spawn(app.command(), stdout=subprocess.PIPE)
    wait_until(lambda: app.statuses() == ["done"])
    output = run.process.communicate()[0].decode()
    assert len(output) < 2_000_000
    assert output.count("The console cannot keep up") == 1
    assert output.endswith("1 job: 1 done\n")


def test_a_job_that_finishes_while_the_launcher_is_suspended_does_not_time_out(app):
    run = app.write("note(); wait_for('go'); return JOB").start("+x=range(4)", n_jobs=4, timeout_s=8)
    app.wait_for_notes(4)
    run.process.send_signal(signal.SIGSTOP)
    app.touch("go")
    time.sleep(8.2)  # the suspension itself
    run.process.send_signal(signal.SIGCONT)
    run.wait()
    assert app.values() == [0, 1, 2, 3]


@HELPERS
def test_a_stopped_helper_does_not_stop_the_sweep(app, helper):
    app.write("note(); JOB or wait_for('never')", config="limit: 1")
    run = app.start("limit=2,100", n_jobs=1, timeout_s="${limit}")
    app.wait_for_notes(1)
    for process in app.processes(helper):
        process.suspend()
    assert "timeout_s=2" in run.wait(1).output
    assert app.statuses() == ["failed", "done"]


def test_a_stopped_supervisor_still_cleans_up_after_a_killed_launcher(app):
    run = app.write("note(); wait_for('never')").start()
    app.wait_for_notes(1)
    run.process.send_signal(signal.SIGSTOP)
    app.processes("ddp-supervisor")[0].suspend()
    run.process.kill()
    app.assert_nothing_left()


def with_supervisors_patched(app, code):
    """A library that the fork server preloads."""
    app.library("fault", f"import time\nfrom ddp_launcher.node.supervisor import output, stopping\n{code}")
    return "import fault"


def test_a_supervisor_that_ignores_a_stop_is_killed_with_its_ranks(app):
    top = with_supervisors_patched(app, "stopping.Stopping.on_stop = lambda *_: []")
    guard = "from ddp_launcher.node.supervisor import client; client._OVERDUE_S = 0"
    assert "timeout_s=1" in app.write("wait_for('never')", top=top, guard=guard).run(timeout_s=1, grace_s=0, code=1)


def test_an_error_on_a_supervisors_thread_fails_its_job(app):
    top = with_supervisors_patched(app, "output.LineSplitter.feed = lambda *_: 1 / 0")
    output = app.write("print('a line'); wait_for('never')", top=top).run(code=1)
    assert "its supervisor failed" in output
    assert "ZeroDivisionError" in output


def test_a_killed_supervisor_leaves_no_child_in_a_session_of_its_own(app):
    app.write(
        """
        import subprocess
        note(child=subprocess.Popen(['sleep', '3000'], start_new_session=True).pid)
        wait_for('never' if JOB == 0 else 'go')
        """
    )
    run = app.start("+x=1,2", n_jobs=2)
    doomed, other = app.wait_for_notes(2)
    psutil.Process(doomed["pid"]).parent().kill()
    run.wait_for_output("watched its ranks was killed")
    assert [psutil.pid_exists(note["child"]) for note in (doomed, other)] == [False, True]
    app.touch("go")
    run.wait(1)


@pytest.mark.parametrize(
    "module, method",
    [
        ("coordinator.attempt", "Attempt._on_returned"),
        ("sweep.job_store", "JobStore._on_starting"),
        ("node.node", "Node._start"),
        ("node.worker", "AttemptTask._assignments"),
    ],
)
def test_an_error_in_our_own_code_ends_the_sweep_with_its_traceback(app, module, method):
    app.write("pass", guard=f"import ddp_launcher.{module} as ours; ours.{method} = lambda *_: 1 / 0")
    assert "ZeroDivisionError" in app.run("+x=range(3)", code=1)


def test_two_ctrl_cs_end_a_launcher_whose_disk_hangs(app):
    guard = """
        from ddp_launcher.sweep.job_store import JobStore
        from ddp_launcher.system import signals
        signals._LAST_CHANCE_S, update = 0.5, JobStore._update
        JobStore._update = lambda *args, **options: update(*args) if args[2] == "waiting" else time.sleep(3000)
    """
    run = app.write("note(); wait_for('never')", guard=guard).start()
    app.wait_for_notes(1)
    run.process.send_signal(signal.SIGINT)
    run.wait_for_output("Ctrl-C ends them now")
    run.process.send_signal(signal.SIGINT)
    run.wait(130)


def limited(kind, soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (soft, hard))}


def test_short_of_descriptors_jobs_wait_and_one_line_names_the_limit(app):
    app.write("note(begin=True); wait_for('go'); note(end=True)")
    run = app.spawn(app.command("+x=range(40)", n_jobs=40), **limited(resource.RLIMIT_NOFILE, 80, 80))
    run.wait_for_output("Jobs wait their turn")
    app.wait_for_notes(2)
    app.touch("go")
    assert run.wait().output.count("open files (ulimit -n 80)") == 1
    assert 1 < most_at_once(app) < 20
    assert app.statuses() == ["done"] * 40


def test_a_soft_limit_is_raised_for_the_launcher_alone(app):
    app.write("import resource; note(limit=resource.getrlimit(resource.RLIMIT_NOFILE)[0]); wait_for('go')")
    run = app.spawn(app.command("+x=range(24)", n_jobs=24), **limited(resource.RLIMIT_NOFILE, 64, 1024))
    app.wait_for_notes(24)
    app.touch("go")
    assert "their turn" not in run.wait().output
    assert set(app.facts("limit")) == {64}


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to become a user who has no other process")
def test_short_of_processes_jobs_wait_and_one_line_names_the_limit(app):
    reads_all = ["--securebits=+no_setuid_fixup", "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    as_user = ["setpriv", f"--reuid={100_000 + os.getpid()}", *reads_all]
    if subprocess.run([*as_user, "true"], check=False).returncode:
        pytest.skip("needs the right to pass on a capability")
    most = 80 + 2 * os.cpu_count()
    command = [*as_user, *app.write("wait_for('go')").command("+x=range(30)", n_jobs=30)]
    run = app.spawn(command, **limited(resource.RLIMIT_NPROC, most, most))
    run.wait_for_output("Jobs wait their turn")
    app.touch("go")
    assert run.wait().output.count(f"processes (ulimit -u {most})") == 1
    assert app.statuses() == ["done"] * 30


# Composing job 150 waits for the test, or for job 0.
SLOW = """
    def folder(num):
        if num == 150:
            touch("composing"); wait_for("go")
        assert num != BAD
        return num
    OmegaConf.register_new_resolver("folder", folder)
"""
BY_RESOLVER = "hydra.sweep.subdir='${folder:${hydra.job.num}}'"


def test_up_to_200_jobs_a_bad_one_stops_the_sweep_before_any_starts(app):
    run = app.write("note()", top="BAD = 199\nif True:" + SLOW).start("+x=range(200)", BY_RESOLVER)
    run.wait_for_output("Launching 200 jobs")
    app.touch("go")
    assert "Job 199 (+x=199)" in run.wait(1).output
    assert not app.notes()


def test_a_larger_sweep_starts_while_it_is_composed_and_a_bad_job_stops_further_starts(app):
    app.write("note(); touch('go'); wait_for('finish')", top="BAD = 151\nif True:" + SLOW)
    run = app.start("+x=range(5000)", BY_RESOLVER, n_jobs=1)
    app.wait_for_notes(1)
    run.wait_for_output("No further job starts, and those that run may finish. Job 151")
    app.touch("finish")
    assert "Job 151 (+x=151)" in run.wait(1).output
    assert app.statuses() == ["done"] + ["waiting"] * 150


def test_ctrl_c_while_composing_gives_no_traceback(app):
    run = app.write("pass", top="BAD = -1\nif True:" + SLOW).start("+x=range(5000)", BY_RESOLVER, n_jobs=1)
    wait_until((app.folder / "composing").exists)
    run.process.send_signal(signal.SIGINT)
    app.touch("go")
    assert "Traceback" not in run.wait(130).output


@pytest.mark.parametrize("function, code", [("socketpair", 1), ("send_fds", 0)])
def test_a_descriptor_that_is_short_just_once_costs_at_most_one_job(app, function, code):
    guard = f"""
        import errno, socket
        plain = socket.{function}
        def fail_once(*args):
            socket.{function} = plain
            touch("was short")
            raise OSError(errno.EMFILE, "Too many open files")
        socket.{function} = fail_once
    """
    output = app.write("return JOB", guard=guard).run("+x=0,1,2", n_jobs=1, start_method="spawn", code=code)
    assert (app.folder / "was short").exists()
    assert app.statuses() == ["failed" if code else "done", "done", "done"]
    assert ("Too many open files" in output) == bool(code)


def test_on_failure_stop_also_stops_the_composing(app):
    output = app.write("raise ValueError('first')").run("+x=range(50000)", on_failure="stop", n_jobs=1, code=1)
    assert "ValueError: first" in output
    assert app.statuses()[0] == "failed" and set(app.statuses()[1:]) <= {"waiting"} and len(app.statuses()) < 5000
