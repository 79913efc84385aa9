"""The hash of the user's code, its kept sources, and its state in git."""

import subprocess
import zlib

import pytest

from ddp_launcher.store.code import Manifest, changed_files, code_file, keep_code, latest_version, read_code


@pytest.fixture
def keep(tmp_path):
    (tmp_path / "sweep/.ddp").mkdir(parents=True)

    def keep(files, root=tmp_path / "project", script=None, sweep="sweep", **options):
        compressed = {str(root / name): zlib.compress(text.encode()) for name, text in files.items()}
        manifest = Manifest(str(root), script, None, [], "", None, [], "")
        return keep_code(tmp_path / sweep, compressed, manifest, ask_git=True, **options)

    return keep


def test_the_hash_follows_the_content_and_not_the_projects_place(tmp_path, keep):
    files = {"train.py": "1", "lab/model.py": "2", "gone.py": "3"}
    first, edited = keep(files), keep({"train.py": "1", "lab/model.py": "edited", "new.py": ""})
    assert keep(files, tmp_path / "moved") == first != edited
    assert changed_files(tmp_path / "sweep", first.code, edited.code) == ["gone.py", "lab/model.py", "new.py"]
    assert read_code(code_file(tmp_path / "sweep", first.code))[0][f"{tmp_path}/project/lab/model.py"] == b"2"
    assert latest_version(tmp_path / "sweep") == first and first.git_commit is None


def test_a_new_file_that_nothing_imports_keeps_the_hash_and_is_kept(tmp_path, keep):
    files = {"train.py": "import model\nplt.plot(losses)", "model.py": "1"}
    first = keep(files)
    assert keep({**files, "plot.py": "import model"}, tmp_path / "moved") == first == keep(files)
    assert read_code(code_file(tmp_path / "sweep", first.code))[0][f"{tmp_path}/project/plot.py"] == b"import model"
    assert keep({**files, "plot.py": "edited"}) != first  # a `_target_` may have named it meanwhile

    (tmp_path / "rerun/.ddp").mkdir(parents=True)
    more = {**files, "plot.py": "import model", "tables.py": ""}
    assert keep(more, sweep="rerun", original_dir=tmp_path / "sweep") == first
    assert len(read_code(code_file(tmp_path / "rerun", first.code))[0]) == 4


@pytest.mark.parametrize(
    "script, added",
    [
        ("try:\n    import local_settings\nexcept ImportError: pass", "local_settings.py"),
        ("from tokenizer import encode", "tokenizer/__init__.py"),
        ("from lab import (\n    data,\n    extras,\n)", "lab/extras.py"),
        ("import os, \\\n    extras", "extras.py"),
        ("", "model/__init__.py"),
    ],
)
def test_a_new_file_that_an_import_can_find_is_other_code(keep, script, added):
    files = {"train.py": script, "model.py": "1"}
    assert keep(files) != keep({**files, added: ""})


def test_two_scripts_of_one_project_are_different_code(keep):
    files = {"train.py": "1", "baseline.py": "2"}
    assert keep(files, script="train.py").code != keep(files, script="baseline.py").code


def test_copies_of_the_code_in_the_sweeps_folder_do_not_count(tmp_path, keep):
    assert keep({"train.py": "1"}, tmp_path) == keep({"train.py": "1", "sweep/train.py": "1"}, tmp_path)


def test_git_is_dirty_after_an_edit_or_with_an_untracked_module_but_not_with_outputs(tmp_path, keep):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, "-C", project, *words], text=True).strip()

    (project := tmp_path / "project").mkdir()
    for name in ("train.py", "config.yaml", "output.pt", "new.py"):
        (project / name).touch()
    git("init", "-q"), git("add", "train.py", "config.yaml"), git("commit", "-qm", "First")
    clean = keep({"train.py": ""})
    assert (clean.git_commit, clean.git_dirty) == (git("rev-parse", "HEAD"), False)
    assert keep({"train.py": "", "new.py": ""}).git_dirty
    (project / "config.yaml").write_text("lr: 1")
    assert keep({"train.py": ""}).git_dirty
