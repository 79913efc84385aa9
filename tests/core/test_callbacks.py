"""`on_job_end` hears each job's true outcome, once."""

import signal

import pytest

NOTING = """
    from hydra.experimental.callback import Callback
    class Noting(Callback):
        def on_job_end(self, config, job_return, **_): note(heard=(job_return.status.name, RANK))
    def peer_has_ended():
        wait_for("pid")
        while os.path.exists(f"/proc/{(HERE / 'pid').read_text()}"): time.sleep(0.01)
    def say_pid():
        (HERE / "pid.tmp").write_text(str(os.getpid())); (HERE / "pid.tmp").rename(HERE / "pid")
"""
CONFIG = "hydra: {callbacks: {noting: {_target_: __main__.Noting}}}"
SAVES_ON_SIGTERM = "signal.signal(signal.SIGTERM, lambda *_: touch('saved')); touch('up'); note(); wait_for('saved')"
IN_RANK_0, IN_LAUNCHER = 0, -1

CASES = {
    "all return": ("pass", "pass", 0, "COMPLETED", IN_RANK_0),
    "rank 0 saves and returns": (SAVES_ON_SIGTERM, "wait_for('up'); 1 / 0", 0, "FAILED", IN_RANK_0),
    "a peer fails later": ("touch('up')", "wait_for('up'); time.sleep(0.3); 1 / 0", 0, "FAILED", IN_RANK_0),
    "a retry succeeds": ("assert ATTEMPT", "pass", 1, "COMPLETED", IN_RANK_0),
    "every attempt fails": ("1 / 0", "pass", 1, "FAILED", IN_RANK_0),
    "an unpicklable value": ("import threading; return threading.Lock()", "pass", 0, "FAILED", IN_RANK_0),
    "a peer outlasts rank 0": ("say_pid()", "peer_has_ended()", 0, "COMPLETED", IN_LAUNCHER),
}


@pytest.mark.parametrize("rank_0, rank_1, restarts, status, where", CASES.values(), ids=CASES)
def test_the_outcome(app, rank_0, rank_1, restarts, status, where):
    app.write(f"if RANK == 0: {rank_0}\nelse: {rank_1}", top=NOTING, config=CONFIG)
    app.run(nproc_per_node=2, max_restarts=restarts, code=int(status == "FAILED"))
    assert app.facts("heard") == [[status, where]]


def test_a_job_that_saves_on_a_signal_has_not_completed(app):
    run = app.write(SAVES_ON_SIGTERM, top=NOTING, config=CONFIG).start()
    app.wait_for_notes(1)
    run.process.send_signal(signal.SIGTERM)
    run.wait(143)
    assert app.facts("heard") == [["FAILED", IN_RANK_0]]
