import os
import signal

import pytest

from harness import BOTH_PATHS, free_ports, is_free, wait_until

STUBBORN = """
    import subprocess
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda signum, _: note(got=signum))
    subprocess.run(["sh", "-c", "trap '' INT TERM; sleep 300 &"], start_new_session=True)
    note(ready=True)
    wait_for("never")
"""


@BOTH_PATHS
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_ranks_get_the_signal_once_and_may_save(app, signum, start_method):
    app.write(
        f"""
        signal.signal({signum.value}, lambda signum, _: (note(got=signum), touch(f"got{{RANK}}")))
        note(ready=True)
        wait_for(f"got{{RANK}}")
        time.sleep(0.2)
        note(saved=True)
        """
    )
    run = app.start("+x=range(3)", nproc_per_node=2, n_jobs=1, start_method=start_method)
    app.wait_for_notes(2, "ready")
    os.killpg(run.process.pid, signum)  # as a terminal does
    assert "Traceback" not in run.wait(128 + signum).output
    assert not app.processes()
    assert (app.facts("got"), app.facts("saved")) == ([signum] * 2, [True] * 2)
    assert app.statuses() == ["interrupted", "waiting", "waiting"]


def test_a_ranks_children_have_the_grace_too(app):
    app.write(
        """
        if os.fork() == 0:
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), note(saved=True), os._exit(0)))
            note(ready=True)
        wait_for("never")
        """
    )
    run = app.start()
    app.wait_for_notes(1, "ready")
    run.process.terminate()
    run.wait(143)
    assert app.facts("saved") == [True]


def test_ranks_are_killed_after_the_grace(app):
    run = app.write(STUBBORN).start(nproc_per_node=2, grace_s=0.3)
    app.wait_for_notes(2, "ready")
    run.process.terminate()
    run.wait(143, timeout_s=60)
    assert not app.processes()


def test_a_second_ctrl_c_skips_the_wait(app):
    run = app.write(STUBBORN).start(nproc_per_node=2, grace_s=1000)
    app.wait_for_notes(2, "ready")
    run.process.send_signal(signal.SIGINT)
    app.wait_for_notes(2, "got")
    run.process.send_signal(signal.SIGINT)
    run.wait(130, timeout_s=60)
    assert not app.processes()


@BOTH_PATHS
def test_nothing_outlives_a_killed_launcher(app, start_method):
    port = free_ports(1)
    run = app.write(STUBBORN).start(nproc_per_node=2, grace_s=1000, master_port=port, start_method=start_method)
    app.wait_for_notes(2, "ready")
    os.killpg(run.process.pid, signal.SIGKILL)
    app.assert_nothing_left()
    assert is_free(port)
    assert not list((app.folder / "tmp").iterdir())
    assert "1 killed" in app.status()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_the_fork_server_imports(app, signum):
    app.env["PYTHONPATH"] = str(app.folder / "site-packages")
    app.file(
        "site-packages/slow.py",
        "import time\nif 'ddp-forkserver' in open('/proc/self/comm').read(): open('importing', 'w'); time.sleep(300)",
    )
    run = app.write("note()", top="import slow").start(preload="[slow]")
    wait_until((app.folder / "importing").exists)
    run.process.send_signal(signum)
    run.wait(130 if signum == signal.SIGINT else -signum, timeout_s=60)
    assert not app.notes()


def test_a_job_that_a_scheduler_signals_directly_is_not_done(app):
    app.write("signal.signal(signal.SIGTERM, lambda *_: touch('got')); note(); wait_for('got')")
    run = app.start()
    app.wait_for_notes(1)
    (supervisor,) = app.processes("ddp-supervisor")
    for process in (supervisor, *supervisor.children()):
        process.terminate()
    assert "stopped by a signal from outside" in run.wait(1).output


def test_user_signals_reach_each_rank_once_and_the_sweep_goes_on(app):
    app.write(
        """
        if RANK < 2:
            for signum in (signal.SIGUSR1, signal.SIGUSR2):
                signal.signal(signum, lambda signum, _: note(got=signum))
        note(ready=True)
        wait_for("go")
        """
    )
    run = app.start("+x=1,2", nproc_per_node=3, n_jobs=1)
    app.wait_for_notes(3, "ready")
    for count, signum in ((2, signal.SIGUSR1), (4, signal.SIGUSR2)):
        os.killpg(run.process.pid, signum)
        app.wait_for_notes(count, "got")
    run.wait_for_output("Ignored SIGUSR2")
    app.touch("go")
    run.wait()
    assert app.facts("got") == [signal.SIGUSR1, signal.SIGUSR2] * 2
    assert app.statuses() == ["done"] * 2


@pytest.mark.parametrize("fails", [False, True])
def test_the_caller_is_left_as_it_was(app, fails):
    app.write(
        f"assert not {fails}",
        guard="""
            import psutil, threading
            signal.signal(signal.SIGTERM, print)
            def state():
                handlers = [signal.getsignal(signum) for signum in signal.valid_signals()]
                return handlers, dict(os.environ), os.getcwd(), psutil.Process().children()
            before, run = state(), main
            def main():
                try:
                    run()
                finally:
                    note(same=state() == before)
        """,
    ).run("+x=1,2", code=int(fails))
    assert app.facts("same") == [True]
