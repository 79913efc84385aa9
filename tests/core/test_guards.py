"""With a private name of another package changed, a sweep is still right."""

import importlib.metadata
import platform
import subprocess

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.system import process


def names_the_version(package):
    version = platform.python_version() if package == "Python" else importlib.metadata.version(package)
    return pytest.raises(LauncherError, check=lambda error: f"does not support {package} {version}," in str(error))


def test_a_lightning_that_keeps_its_rank_elsewhere_is_left_to_the_ranks(app):
    app.library("torchmetrics", "")
    (app.folder / "site-packages/torchmetrics.py").unlink()
    app.file("site-packages/torchmetrics/__init__.py", "from torchmetrics.utilities.prints import RANK")
    app.file("site-packages/torchmetrics/utilities/prints.py", "import os\nRANK = os.environ.get('LOCAL_RANK')")
    output = app.write("note(seen=torchmetrics.RANK)", top="import torchmetrics").run(nproc_per_node=2)
    assert app.facts("seen") == ["0", "1"] and "Each rank imports torchmetrics itself" in output


def test_the_interpreters_flags(monkeypatch):
    monkeypatch.delattr(subprocess, "_args_from_interpreter_flags")
    with names_the_version("Python"):
        process.python_command("module", [])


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
