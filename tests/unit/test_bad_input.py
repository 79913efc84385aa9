"""A short error that names the cause, before anything starts."""

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.schema import JobSettings, SweepSettings, read_settings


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
