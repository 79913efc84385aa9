"""A short error that names the cause, before anything starts: a case for each place that refuses.

tests/unit has the other messages.
"""

import pytest


@pytest.mark.parametrize(
    "overrides, words",
    [
        (["hydra.launcher.n_jobs=0"], ["hydra.launcher.n_jobs=0", "from 1 up", "auto"]),
        (["hydra.launcher.nproc_per_node=${n}", "n=1,two"], ["Job 1 (n=two)", "nproc_per_node=two", "auto or gpu"]),
        (["+hydra.launcher.nprocs=2"], ["hydra.launcher.nprocs is not a setting"]),
        (["+a=range(1000)", "+b=range(1000)"], ["more jobs than hydra.launcher.max_jobs=100000"]),
        (["+a=range(1000000000000)", "hydra.launcher.max_jobs=9"], ["hydra.launcher.max_jobs=9"]),
        (["+a=tag(log,interval(1,2))"], ["+a=tag(log,interval(1,2)) needs a search", "hydra/sweeper=ddp_optuna"]),
        (["+a=glob(pre/*/last.pt)"], ["+a=glob(pre/*/last.pt) has no values", "does not match files"]),
        (["hydra.launcher.n_jobs=${gone}"], ["hydra.launcher.n_jobs has no value", "'gone' not found"]),
        (["hydra.launcher.preload=[nowhere]"], ["preload names nowhere"]),
        (["hydra.launcher.nodes_per_job=2"], ["nodes_per_job=2", "the sweep has 1."]),
        (["+env=fine,copying"], ["Job 1 (+env=copying)", "env_copy names NOT_SET, which is not set"]),
        (["hydra.job.env_copy=[DDP_LAUNCHER_KEY]"], ["DDP_LAUNCHER_KEY must not be"]),
        (["hydra.sweep.dir=app.py/sweep"], ["hydra.sweep.dir=app.py/sweep cannot be written"]),
    ],
    ids=lambda value: value[0],
)
def test_refused(app, overrides, words):
    app.write("note()", config="n: 1")
    app.file("env/fine.yaml", "{}")
    app.file("env/copying.yaml", "# @package _global_\nhydra: {job: {env_copy: [NOT_SET]}}")
    output = app.run(*overrides, code=1)
    assert all(word in output for word in words), output
    assert "Traceback" not in output
    assert not app.notes()


def test_a_return_value_that_cannot_be_pickled(app):
    output = app.write("import threading; return threading.Lock() if JOB == 0 else 1").run("+x=1,2", code=1)
    assert "return value, a lock, cannot be pickled" in output
    assert "Traceback" not in output
    assert app.statuses() == ["failed", "done"]


def test_a_return_value_that_cannot_be_unpickled(app):
    app.write("return Bomb()", top="class Bomb:\n    def __reduce__(self): return int, ('x',)")
    assert "return value cannot be unpickled" in app.run(code=1)
    assert app.statuses() == ["done"]


def test_settings_that_cannot_take_effect_are_named(app):
    app.write("pass", config="x: 1")
    output = app.run("x=2,3", "hydra.run.dir=out", n_jobs="${x}", backend="gloo", failure_value=0)
    for text in ("n_jobs holds for the whole sweep", "backend has no", "failure_value has no", "run.dir has no"):
        assert output.count(text) == 1
