"""Hydra's own tests for launchers."""

import pytest
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.plugins.launcher import Launcher
from hydra.test_utils import launcher_common_tests as common
from hydra.version import VersionBase


@pytest.fixture(autouse=True)
def no_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def no_version_base(monkeypatch):
    """On Hydra 1.3 the suites expect none, and an earlier test that composed a config has left its own behind."""
    monkeypatch.delitem(Singleton._instances, VersionBase, raising=False)


def test_discovery():
    assert "DDPLauncher" in [plugin.__name__ for plugin in Plugins.instance().discover(Launcher)]


# The first two suites launch from inside pytest, whose other tests have imported far more than the tasks need.
@pytest.mark.quick
@pytest.mark.parametrize("launcher_name, overrides", [("ddp", ["hydra.launcher.preload=[]"])])
class TestLauncher(common.LauncherTestSuite):
    pass


@pytest.mark.parametrize(
    "launcher_name, overrides", [("ddp", ["hydra.launcher.preload=[]", "hydra.sweeper.max_batch_size=2"])]
)
class TestBatchedSweeper(common.BatchedSweeperTestSuite):
    pass


@pytest.mark.parametrize("task_launcher_cfg, extra_flags", [({}, ["-m", "hydra/launcher=ddp"])])
class TestIntegration(common.IntegrationTestSuite):
    pass
