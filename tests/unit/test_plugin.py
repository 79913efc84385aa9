"""The plugin's configs and settings."""

import copy
import pickle
from types import SimpleNamespace

import cloudpickle
import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from omegaconf.errors import ConfigAttributeError

from ddp_launcher.settings.schema import SweepSettings, without_effect


def test_an_unsupported_system_is_told_so(monkeypatch):
    from hydra_plugins.hydra_ddp_launcher import launcher

    monkeypatch.setattr(launcher, "os", SimpleNamespace(name="nt"))
    with pytest.raises(Exception, match="runs on Linux and macOS"):
        launcher.DDPLauncher().setup(hydra_context=None, task_function=None, config=None)


def test_the_configs_are_built_only_when_hydra_loads_them():
    Plugins.instance()
    store = ConfigStore.instance()
    assert "node" not in vars(store.repo["hydra"]["launcher"]["ddp_ray.yaml"])
    for copied in (store, copy.deepcopy(store), pickle.loads(cloudpickle.dumps(store))):  # as other launchers send it
        loaded = copied.load("hydra/launcher/ddp_ray.yaml")
        assert (loaded.provider, loaded.group) == ("hydra-ddp-launcher", "hydra/launcher")
        assert (loaded.node.nodes_per_job, loaded.node.n_jobs, loaded.node.max_restarts) == (1, "auto", None)
    with pytest.raises(ConfigAttributeError, match="Key 'partition' not in 'DDPRayLauncherConf'"):
        loaded.node.partition = "gpu"
    assert pickle.loads(pickle.dumps(loaded.node)) == loaded.node


def test_a_setting_that_another_one_cancels_is_named():
    assert without_effect(SweepSettings(failure_value=0, on_failure="ignore", preload=("numpy",))) == []
    assert without_effect(SweepSettings(failure_value=0, preload=("numpy",), start_method="spawn")) == [
        "hydra.launcher.failure_value has no effect without hydra.launcher.on_failure=ignore.",
        "hydra.launcher.preload has no effect without hydra.launcher.start_method=warm.",
    ]
