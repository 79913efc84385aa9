"""Keeping the user's modules as they were when the sweep began."""

import importlib
import os
import sys
import time
import zlib

import psutil
import pytest

from ddp_launcher.program import capture, sources
from ddp_launcher.protocol.program import Sources


def test_modules_are_found_behind_a_large_folder_of_data(tmp_path):
    for name in [*(f"data/train/n{number}" for number in range(2100)), "src/models/nets/blocks"]:
        (tmp_path / name).mkdir(parents=True)
    (module := tmp_path / "src/models/nets/blocks/block.py").touch()
    assert list(sources.find_modules([str(tmp_path)])) == [str(module)]


def test_modules_are_found_among_thousands_of_logs(tmp_path):
    modules = {tmp_path / f"{number}_model.py" for number in range(30)}
    for path in [*modules, *(tmp_path / f"slurm-{number}.out" for number in range(5000))]:
        path.touch()
    assert set(sources.find_modules([str(tmp_path)])) == set(map(str, modules))


def test_an_edited_module_runs_as_it_was_or_is_named(tmp_path, monkeypatch):
    def write(name, word, when):
        (tmp_path / f"{name}.py").write_text(f"WORD = {word!r}")
        os.utime(tmp_path / f"{name}.py", (when, when))

    began, warnings = time.time() - 100, []
    names = ["edited_one", "deleted_one", "missed_one", "missed_and_edited_one", "generated_one"]
    for name in names[:4]:
        write(name, "old", began - 1)
    with monkeypatch.context() as only_here:
        only_here.setattr(sys, "path", [str(tmp_path)])
        only_here.setattr(sys, "modules", {})
        kept = {file: source for file, source in sources.capture_sources().files.items() if "missed_" not in file}
    write("edited_one", "new", began + 1)
    write("missed_and_edited_one", "new", began + 1)
    (tmp_path / "deleted_one.py").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    finder = sources.CapturedSources(Sources(kept, began), warnings.append)
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    write("generated_one", "new", time.time() + 1)
    assert [importlib.import_module(name).WORD for name in names] == ["old", "old", "old", "new", "new"]
    assert [text.removeprefix(f"{tmp_path}/").partition(" the sweep")[0] for text in warnings] == [
        "edited_one.py has changed since",
        "deleted_one.py has changed since",
        "missed_and_edited_one.py could not be kept as it was when",
    ]
    assert sources.capture_sources() is finder.sources  # as in a Slurm allocation


def test_imports_work_after_the_working_directory_is_deleted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    assert sources.CapturedSources(Sources({}, 0)).find_spec("anything", [""]) is None


def test_the_variables_that_code_assigns_are_found():
    code = b"""
        os.environ["A_1"] = os.environ["READ"]; environ.setdefault('B_2', "x"); os.putenv("C_3", "x")
        os.environ.update({
            "D_4": "x"}, E_5="x")
        if os.environ["COMPARED"] == os.getenv("ALSO_READ"): pass
    """
    kept = Sources({"a.py": zlib.compress(code), "unused.py": zlib.compress(b"os.putenv('UNUSED', '')")}, 0)
    assert sources.assigned_variables(kept, ["a.py"]) == {"A_1", "B_2", "C_3", "D_4", "E_5"}


@pytest.mark.parametrize("recorded, is_intact", [({"DATASET": "at start"}, True), ({}, False), ({"x lr": "1"}, False)])
def test_the_first_environment_is_used_unless_a_title_has_overwritten_it(monkeypatch, recorded, is_intact):
    monkeypatch.setenv("DATASET", "now")
    monkeypatch.setattr(psutil.Process, "environ", lambda _: recorded)
    assert capture.environment_at_start()["DATASET"] == ("at start" if is_intact else "now")
