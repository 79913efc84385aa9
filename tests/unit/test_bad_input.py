"""The messages for bad settings and for jobs that could never start. tests/core has real apps that show them."""

import re

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode

from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose.checks import check_job, check_mean_over
from ddp_launcher.compose.composer import Composer
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.settings.schema import JobSettings, SweepSettings, read_settings
from ddp_launcher.store.sweep_info import SweepInfo
from harness import settings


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
        "devices": [2, "0,1", [0, 0], [-1], [[0]], ["0-3"], ["cuda:0", "cuda:1"], ["0 1"], ["gpu0"], ["all"]],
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
        typed = f"hydra.launcher.{name}={value}" if value != "" else f"hydra.launcher.{name}=''"
        with pytest.raises(LauncherError, match=rf"^{re.escape(typed)} is not valid\. Use \S.+\.$"):
            read_settings(kind, {name: value}, {})


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Composes job 3 from its overrides, and checks it against one machine with no devices."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DDP_LAUNCHER_KEY", "secret")
    (tmp_path / "config.yaml").write_text("n: 1")
    nodes = [NodeInfo("here", devices=(), cores=2, tasks=1, address="127.0.0.1")]

    def check(*overrides):
        of_launcher = [override for override in overrides if override.startswith("hydra.launcher.")]
        of_job = [override for override in overrides if override not in of_launcher]
        with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
            loader = GlobalHydra.instance().config_loader()
            master = loader.load_configuration("config", ["hydra/launcher=ddp", *of_launcher], RunMode.MULTIRUN)
            composer = Composer(SweepLoader(loader, master), None, "sweep", lambda demand: nodes, {}, SweepInfo())
            job = composer.compose(of_job, 3)
        check_job(job, nodes)
        return job

    return check


def test_mean_over_must_name_a_key(check):
    job = check("+seed=0")
    check_mean_over(job, ["seed", "n", "hydra/output"])
    with pytest.raises(LauncherError, match="mean_over names sede, which is no key"):
        check_mean_over(job, ["seed", "sede"])


def test_a_good_job_passes(check):
    check("n=2", "hydra.launcher.nproc_per_node=${n}", "+hydra.job.env_set.MASTER_PORT=1024")


@pytest.mark.parametrize(
    "overrides, words",
    [
        (["hydra.launcher.nproc_per_node=${n}", "n=two"], ["(n=two)", "nproc_per_node=two", "auto or gpu"]),
        (["hydra.launcher.nodes_per_job=2"], ["nodes_per_job=2", "the sweep has 1."]),
        (["+hydra.job.env_set.WORLD_SIZE=2"], ["env_set.WORLD_SIZE", "Use hydra.launcher.nproc_per_node"]),
        (["+hydra.job.env_set={2X:1}"], ["'2X' is no variable name"]),
        (["+hydra.job.env_set.MASTER_PORT=80a"], ["MASTER_PORT=80a", "1024 to 65535"]),
        (["+hydra.job.env_set.X=${nowhere}"], ["env_set.X has no value", "nowhere"]),
        (["+hydra.job.env_set.CUDA_VISIBLE_DEVICES=0-3"], ["CUDA_VISIBLE_DEVICES=0-3 is not valid", "number or UUID"]),
        (["hydra.job.env_copy=[NOT_SET]"], ["env_copy names NOT_SET, which is not set"]),
        (["hydra.job.env_copy=[DDP_LAUNCHER_KEY]"], ["DDP_LAUNCHER_KEY must not be"]),
        (
            ["+hydra.job.env_set.CUDA_VISIBLE_DEVICES=7", *settings(nproc_per_node=2, init_process_group=True)],
            ["names 1 device(s) (7)", "needs 2 for 2 ranks"],
        ),
        (["hydra.sweep.dir=.", "hydra.sweep.subdir=config.yaml/0"], ["config.yaml is not a writable folder"]),
        ([f"hydra.sweep.subdir={'x' * 256}"], ["longer than 255 bytes"]),
    ],
    ids=lambda value: value[0][:50],
)
def test_a_job_that_could_never_start_is_refused(check, overrides, words):
    with pytest.raises(LauncherError, match=r"^Job 3\b") as refusal:
        check(*overrides)
    assert all(word in str(refusal.value) for word in words), refusal.value


def test_a_null_stall_s_turns_the_stall_off_so_no_job_can_fail_on_it(check):
    assert (check().stall_s, check(*settings(stall_s="null")).stall_s) == (300, None)
    with pytest.raises(LauncherError, match="on_stall=fail needs a time"):
        check(*settings(stall_s="null", on_stall="fail"))
