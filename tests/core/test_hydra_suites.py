"""Hydra's own tests for launchers."""

import pytest
from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.test_utils import launcher_common_tests as common


@pytest.fixture(autouse=True)
def no_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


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
