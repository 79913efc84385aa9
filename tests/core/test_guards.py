"""With a private name of another package taken away, a sweep is right or stops. test_composing.py has more."""

import importlib.metadata
import multiprocessing.spawn
import platform
import subprocess
import types

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from omegaconf import Node
from omegaconf.basecontainer import BaseContainer

from ddp_launcher.compat.hydra import entry, hydra_state, search_path
from ddp_launcher.errors import LauncherError
from ddp_launcher.rank.children import Inheritance
from ddp_launcher.rank.groups import Groups
from ddp_launcher.rank.store_hooks import Place, StoreHooks
from ddp_launcher.system import process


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


@pytest.mark.parametrize("hooks", [Groups(None), StoreHooks(Place("", 0, "", 0, 1, 0))])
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


def test_a_lightning_that_keeps_its_rank_elsewhere_is_left_to_the_ranks(app):
    app.library("torchmetrics", "")
    (app.folder / "site-packages/torchmetrics.py").unlink()
    app.file("site-packages/torchmetrics/__init__.py", "from torchmetrics.utilities.prints import RANK")
    app.file("site-packages/torchmetrics/utilities/prints.py", "import os\nRANK = os.environ.get('LOCAL_RANK')")
    output = app.write("note(seen=torchmetrics.RANK)", top="import torchmetrics").run(nproc_per_node=2)
    assert app.facts("seen") == ["0", "1"] and "Each rank imports torchmetrics itself" in output


def test_what_multiprocessing_sends_to_a_child(monkeypatch):
    monkeypatch.delattr(multiprocessing.spawn, "get_preparation_data")
    with names_the_version("Python"):
        Inheritance(None, {}).pass_on()


def test_the_interpreters_flags(monkeypatch):
    monkeypatch.delattr(subprocess, "_args_from_interpreter_flags")
    with names_the_version("Python"):
        process.python_command("module", [])


@pytest.mark.parametrize("name", ["atexit._run_exitfuncs", "threading._shutdown"])
def test_a_rank_never_skips_pythons_exit(app, name):
    output = app.write("note()", guard=f"import atexit, threading; del {name}").run(code=1)
    assert f"Python {platform.python_version()}, which has no {name}" in output
    assert not app.notes()


def test_an_excluded_module_is_not_preloaded_when_importlib_changes(app):
    app.env["PYTHONPATH"] = f"{app.folder / 'site-packages'}:{app.folder}"
    app.file(
        "site-packages/sitecustomize.py",
        """
        from importlib._bootstrap import _find_and_load as function
        function.__code__ = function.__code__.replace(co_name="renamed")
        """,
    )
    app.file("site-packages/lib.py", "import mine")
    app.file("mine.py", "import os\nIMPORTED_BY = int(os.readlink('/proc/self'))")
    output = app.write("return lib.mine.IMPORTED_BY == os.getpid()", top="import lib").run(preload="[lib]")
    assert app.values() == [True]
    assert "Each rank imports lib itself, since it imports mine" in output


def test_an_app_that_chooses_another_launcher_is_untouched(app):
    app.write(
        """
        import gc, types
        functions = (item for item in gc.get_objects() if isinstance(item, types.FunctionType))
        ours = [f for f in functions if "ddp_launcher" in f.__code__.co_filename]
        note(imported="ddp_launcher" in sys.modules, wrapped=[f.__name__ for f in ours if hasattr(f, "__wrapped__")])
        """
    )
    app.run(launcher="basic")
    assert (app.facts("imported"), app.facts("wrapped")) == ([False], [[]])
