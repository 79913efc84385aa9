"""A short error that names the cause, before anything starts."""

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.schema import JobSettings, SweepSettings, read_settings
from harness import settings


def assert_refused(app, output, *words):
    assert all(word in output for word in words), output
    assert "Traceback" not in output
    assert not app.notes()


@pytest.mark.parametrize(
    "overrides, words",
    [
        (["hydra.launcher.n_jobs=0"], ["hydra.launcher.n_jobs=0", "from 1 up", "auto"]),
        (["hydra.launcher.nproc_per_node=${n}", "n=1,two"], ["Job 1 (n=two)", "nproc_per_node=two", "auto or gpu"]),
        (["+hydra.launcher.nprocs=2"], ["hydra.launcher.nprocs is not a setting"]),
        (["+a=range(1000)", "+b=range(1000)"], ["more jobs than hydra.launcher.max_jobs=100000"]),
        (["+a=range(1000000000000)", "hydra.launcher.max_jobs=9"], ["hydra.launcher.max_jobs=9"]),
        (["hydra.launcher.preload=[nowhere]"], ["preload names nowhere"]),
        (["hydra.launcher.nodes_per_job=2"], ["nodes_per_job=2", "has 1"]),
        (["+hydra.job.env_set.WORLD_SIZE=2"], ["env_set.WORLD_SIZE", "Use hydra.launcher.nproc_per_node"]),
        (["+hydra.job.env_set={2X:1}"], ["'2X' is no variable name"]),
        (["+hydra.job.env_set.MASTER_PORT=80a"], ["MASTER_PORT=80a", "1024 to 65535"]),
        (["+hydra.job.env_set.X=${nowhere}"], ["env_set.X has no value", "nowhere"]),
        (["+env=fine,copying"], ["Job 1 (+env=copying)", "env_copy names NOT_SET, which is not set"]),
        (["hydra.job.env_copy=[DDP_LAUNCHER_KEY]"], ["DDP_LAUNCHER_KEY must not be"]),
        (
            ["+hydra.job.env_set.CUDA_VISIBLE_DEVICES=7", *settings(nproc_per_node=2, init_process_group=True)],
            ["names 1 device(s) (7)", "needs 2 for 2 ranks"],
        ),
        (["hydra.sweep.dir=app.py/sweep"], ["hydra.sweep.dir=app.py/sweep cannot be written"]),
        (["hydra.sweep.subdir=../app.py/0"], ["app.py is not a writable folder"]),
    ],
    ids=lambda value: value[0],
)
def test_refused(app, overrides, words):
    app.write("note()", config="n: 1")
    app.file("env/fine.yaml", "{}")
    app.file("env/copying.yaml", "# @package _global_\nhydra: {job: {env_copy: [NOT_SET]}}")
    assert_refused(app, app.run(*overrides, code=1), *words)


def test_a_return_value_that_cannot_be_pickled(app):
    output = app.write("import threading; return threading.Lock() if JOB == 0 else 1").run("+x=1,2", code=1)
    assert "return value, a lock, cannot be pickled" in output
    assert "Traceback" not in output
    assert app.statuses() == ["failed", "done"]


def test_a_return_value_that_cannot_be_unpickled(app):
    app.write("return Bomb()", top="class Bomb:\n    def __reduce__(self): return int, ('x',)")
    assert "return value cannot be unpickled" in app.run(code=1)
    assert app.statuses() == ["failed"]


@pytest.mark.parametrize(
    "name, values",
    {
        "nproc_per_node": [0, -1, 1.5, True, "many", [2]],
        "init_process_group": ["maybe", 2],
        "backend": ["glue", 1],
        "devices_per_rank": [-1, 0.5],
        "max_restarts": [-1, False],
        "timeout_s": [0, -1, "1h", float("nan"), float("inf")],
        "nodes_per_job": [0, "some"],
        "n_jobs": [0, -2, ""],
        "max_jobs": [0, "many"],
        "master_port": [0, 80, 65536],
        "start_method": ["fork"],
        "preload": [[1], ["a b"], True],
        "devices": [2, "0,1", [0, 0], [-1], [[0]]],
        "jobs_per_device": [0],
        "stagger_s": [-1],
        "on_failure": ["raise"],
        "grace_s": [-1, "soon"],
        "progress": ["fancy"],
        "nnodes": [0, "3:2", "1:2:3", "0:1"],
        "node_rank": [-1],
        "master_addr": ["host:1234", "two words"],
        "rdzv_backend": ["zookeeper"],
        "rdzv_endpoint": ["host:port", "host:70000"],
        "rdzv_conf": ["join_timeout", "join_timeout=soon", {"is_host": "maybe"}],
    }.items(),
)
def test_each_setting_refuses_bad_values_by_name(name, values):
    kind = JobSettings if hasattr(JobSettings, name) else SweepSettings
    for value in values:
        with pytest.raises(LauncherError, match=rf"^hydra.launcher.{name}=.* is not valid. Use \w+|'name"):
            read_settings(kind, {name: value}, {})


@pytest.mark.parametrize("value", ["[0-3]", "[cuda:0,cuda:1]", "['0 1']", "[gpu0]", "[all]"])
def test_devices_that_cuda_would_misread(app, value):
    assert "each by its number or UUID" in app.write("note()").run(devices=value, code=1)


def test_the_same_in_env_set(app):
    assert "CUDA_VISIBLE_DEVICES=0-3 is not valid" in app.write("note()").run(
        "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=0-3", code=1
    )


def test_settings_that_cannot_take_effect_are_named(app):
    app.write("pass", config="x: 1")
    output = app.run("x=2,3", "hydra.run.dir=out", n_jobs="${x}", backend="gloo", failure_value=0)
    for text in ("n_jobs holds for the whole sweep", "backend has no", "failure_value has no", "run.dir has no"):
        assert output.count(text) == 1
