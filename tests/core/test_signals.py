"""Signals to the launcher and to ranks: who gets them, what is left afterwards, and the status of the job."""

import contextlib
import os
import signal

import psutil
import pytest

from harness import BOTH_PATHS, free_ports, is_free, wait_until

STUBBORN = """
    import subprocess
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda signum, _: note(got=signum))
    subprocess.run(["sh", "-c", "trap '' INT TERM; sleep 3000 &"], start_new_session=True)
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


@pytest.mark.quick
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
    assert not list(app.tmp.iterdir())
    assert "1 killed" in app.status()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_the_fork_server_imports(app, signum):
    app.env["PYTHONPATH"] = str(app.folder / "site-packages")
    app.file(
        "site-packages/slow.py",
        "import time\nif 'ddp-forkserver' in open('/proc/self/comm').read(): open('importing', 'w'); time.sleep(3000)",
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
    for process in (*supervisor.children(), supervisor):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    run.wait(1)
    assert app.statuses() == ["interrupted"]


# Each is a way to take the signal that `send` sends to the rank itself, and then to leave the task.
ENDINGS = """
    import asyncio
    from signal import signal as set_handler

    def returns(signum, send):
        set_handler(signum, lambda *_: None); send()

    def exits(signum, send):
        signal.signal(signum, lambda *_: sys.exit()); send()

    def vanishes(signum, send):
        signal.signal(signum, lambda *_: os._exit(0)); send()

    def fails_to_save(signum, send):
        returns(signum, send); raise OSError("no space")

    def default_action(signum, send):
        signal.signal(signum, signal.default_int_handler if signum == signal.SIGINT else signal.SIG_DFL); send()

    def waits(signum, send):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signum]); send(); signal.sigwait([signum])

    def in_asyncio(signum, send):
        async def train():
            asyncio.get_running_loop().add_signal_handler(signum, (got := asyncio.Event()).set); send()
            await got.wait()
        asyncio.run(train())
"""


def test_a_rank_that_is_signalled_interrupts_its_job_however_it_leaves_and_a_resume_runs_it_again(app):
    app.write(
        """
        if RANK == JOB % 2 and not (HERE / "resumed").exists():
            signum = getattr(signal, cfg.signal)
            globals()[cfg.how](signum, lambda: os.kill(os.getpid(), signum))
        return JOB
        """,
        top=ENDINGS,
    )
    ways = ["returns", "exits", "vanishes", "fails_to_save", "default_action", "waits", "in_asyncio"]
    sweep, count = ["+signal=SIGTERM,SIGINT,SIGUSR1", f"+how={','.join(ways)}"], 3 * len(ways)
    output = app.run(*sweep, nproc_per_node=2, code=1)
    assert app.statuses() == ["interrupted"] * count
    assert output.count("was stopping") == output.count("raised OSError: no space") == 3
    app.touch("resumed")
    app.run(*sweep, nproc_per_node=2, resume=True)
    assert app.values() == list(range(count))


def test_a_job_that_saves_on_a_user_signal_and_trains_on_is_interrupted_and_a_resume_finishes_it(app):
    app.write(
        """
        handler = lambda *_: (HERE / "checkpoint").write_text("saved")
        assert signal.signal(signal.SIGUSR1, handler) == signal.SIG_DFL and signal.getsignal(signal.SIGUSR1) is handler
        if not (HERE / "checkpoint").exists():
            import psutil
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(2 * (time.time() - psutil.Process().parent().create_time() + 1))  # longer than it has run so far
            note(trained_on=True)
        """
    )
    assert "A resume runs it again." in app.run(grace_s=0.1, code=1)
    assert app.statuses() == ["interrupted"] and app.notes("trained_on")
    app.run(resume=True)
    assert app.statuses() == ["done"]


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
    run.wait(1)
    assert app.facts("got") == [signal.SIGUSR1, signal.SIGUSR2] * 2
    assert app.statuses() == ["interrupted", "done"]  # the first may have returned because of the signal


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
