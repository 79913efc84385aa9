"""With a private name of another package taken away, we stop with an error that names the package's version."""

import atexit
import importlib.metadata
import multiprocessing.spawn
import platform
import sys
import threading
import types

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from omegaconf import Node
from omegaconf.basecontainer import BaseContainer

from ddp_launcher.compat import python
from ddp_launcher.compat.hydra import entry, hydra_state, search_path
from ddp_launcher.compat.torch import preloading
from ddp_launcher.compat.torch.group_hooks import GroupHooks
from ddp_launcher.compat.torch.store_hooks import Place, StoreHooks
from ddp_launcher.errors import LauncherError
from ddp_launcher.rank.children import Inheritance

pytestmark = pytest.mark.matrix


def names_the_version(package):
    version = platform.python_version() if package == "Python" else importlib.metadata.version(package)
    return pytest.raises(LauncherError, check=lambda error: f"does not support {package} {version}," in str(error))


@pytest.mark.parametrize(
    "package, owner, name",
    [
        ("hydra-core", Singleton, "_instances"),
        ("hydra-core", HydraConfig.instance, "cfg"),
        ("omegaconf", BaseContainer, "_resolvers"),
        ("omegaconf", Node, "_get_full_key"),
    ],
)
def test_hydras_state(monkeypatch, package, owner, name):
    setup_globals()
    hydra_state.check_support()
    monkeypatch.delattr(owner() if name == "cfg" else owner, name)  # other tests replace that instance
    with names_the_version(package):
        hydra_state.check_support()


def test_resolvers_that_are_called_in_another_way(monkeypatch):
    monkeypatch.setitem(hydra_state.resolvers(), "now", lambda context, args: None)
    with names_the_version("omegaconf"):
        hydra_state.check_support()


@pytest.mark.parametrize("hooks", [GroupHooks(), StoreHooks(Place("", 0, "", 0, 1, 0))])
def test_torchs_process_groups(hooks):
    dist = types.SimpleNamespace(is_available=lambda: True, distributed_c10d=types.SimpleNamespace())
    with names_the_version("torch"):
        hooks.patch(dist)


def test_hydras_entry(monkeypatch):
    monkeypatch.setattr(entry, "_original", None)
    monkeypatch.setattr(entry.utils, "_run_hydra", lambda args: None)
    with names_the_version("hydra-core"):
        entry.install()
    monkeypatch.delattr(entry.utils, "_run_hydra")
    with names_the_version("hydra-core"):
        entry.install()


def test_hydras_search_path(monkeypatch):
    search_path.check_support()
    monkeypatch.setattr(search_path, "ConfigRepository", object)
    with names_the_version("hydra-core"):
        search_path.check_support()


def test_what_multiprocessing_sends_to_a_child(monkeypatch):
    monkeypatch.delattr(multiprocessing.spawn, "get_preparation_data")
    with names_the_version("Python"):
        Inheritance(None, {}).pass_on()


@pytest.mark.parametrize("module, name", [(atexit, "_run_exitfuncs"), (threading, "_shutdown")])
def test_pythons_exit(monkeypatch, module, name):
    python.check_support()
    monkeypatch.delattr(module, name)
    with names_the_version("Python"):
        python.check_support()


def test_torchs_ways_to_the_cuda_driver(monkeypatch):
    cuda_build = types.SimpleNamespace(_cuda_getDeviceCount=None, _cuda_init=None)
    monkeypatch.setitem(sys.modules, "torch._C", cuda_build)
    assert [name for _, name in preloading.cuda_entry_points()] == ["_cuda_getDeviceCount", "_cuda_init"]
    monkeypatch.setitem(sys.modules, "torch._C", types.SimpleNamespace())
    assert not list(preloading.cuda_entry_points())
