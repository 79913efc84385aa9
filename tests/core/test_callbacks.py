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


COLLECTING = """
    from hydra.experimental.callback import Callback
    class Collecting(Callback):
        def __init__(self): self.heard, self.lock = [], threading.Lock() if os.environ["HAS_LOCK"] else None
        def on_job_start(self, config, **_):
            if config.get("counts"): self.heard.append("start")
        def on_job_end(self, job_return, **_):
            self.heard.append([job_return.return_value, job_return.cfg.x, os.path.basename(os.getcwd())])
            note(ended=True)
        def on_multirun_end(self, **_): note(collected=sorted(self.heard))
    class Paired(Callback):
        def on_job_start(self, config, **_): self.x = config.x
        def on_job_end(self, **_): note(paired=[self.x, RANK])
    import threading
"""
BOTH = "hydra: {callbacks: {a: {_target_: __main__.Collecting}, b: {_target_: __main__.Paired}}}"


@pytest.mark.parametrize("form, has_lock", [("basic", ""), ("plugin", ""), ("command", ""), ("plugin", "yes")])
def test_a_callback_collects_all_jobs_for_the_sweeps_end(app, form, has_lock):
    app.write("return 10 * cfg.x", top=COLLECTING, config=BOTH)
    overrides = "+x=1,2", "hydra.job.chdir=true"
    commands = {
        "basic": app.command(*overrides, launcher="basic"),
        "plugin": app.command(*overrides, nproc_per_node=2),
        "command": app.run_command("--nproc-per-node 2", *overrides),
    }
    app.spawn(commands[form], {"HAS_LOCK": has_lock}).wait()
    assert app.facts("collected") == [[[10, 1, "0"], [20, 2, "1"]]]
    assert len(app.facts("ended")) == 2
    assert app.facts("paired") == [[x, -1 if form == "basic" else IN_RANK_0] for x in (1, 2)]


def test_a_callback_whose_state_would_be_split_stops_the_job_before_its_task(app):
    app.write("note(ran=True)", top=COLLECTING, config=BOTH)
    output = app.run("+x=1", "+counts=true", code=1, env={"HAS_LOCK": ""})
    assert "Collecting in hydra.callbacks changes self.heard in on_job_start" in output
    assert not app.facts("ran")
