"""The hash of the user's code, its kept sources, and its state in git."""

import subprocess
import tempfile
import zlib
from pathlib import Path

import pytest

from ddp_launcher.store.code import Manifest, code_file, keep_code, latest_version, read_code
from ddp_launcher.store.code_versions import CodeVersions
from ddp_launcher.store.record import JobRecord


@pytest.fixture
def keep(tmp_path):
    (tmp_path / "sweep/.ddp").mkdir(parents=True)

    def keep(files, root=tmp_path / "project", script=None, sweep="sweep"):
        compressed = {str(root / name): zlib.compress(text.encode()) for name, text in files.items()}
        manifest = Manifest(str(root), script, None, [], "", None, [], "")
        return keep_code(tmp_path / sweep, compressed, manifest, ask_git=True)

    return keep


def job_with(version, imports=None, started_at=0):
    return JobRecord("0", 0, [], "", "0", code=version.code, imports=imports, started_at=started_at)


def test_the_hash_follows_the_content_and_not_the_projects_place(tmp_path, keep):
    files = {"train.py": "1", "lab/model.py": "2", "gone.py": "3"}
    first, edited = keep(files), keep({"train.py": "1", "lab/model.py": "edited", "new.py": ""})
    assert keep(files, tmp_path / "moved") == first != edited
    assert CodeVersions().changed_files(tmp_path / "sweep", job_with(first), edited.code) == ["lab/model.py"]
    assert read_code(code_file(tmp_path / "sweep", first.code))[0][f"{tmp_path}/project/lab/model.py"] == b"2"
    assert latest_version(tmp_path / "sweep") == first and first.git_commit is None


@pytest.mark.parametrize(
    "edits, imports, differs",
    [
        ({"model.py": "def f(): return 2"}, ["model.py"], True),
        ({"model.py": "def f(:"}, ["model.py"], True),
        ({"train.py": "import model as other"}, [], True),
        ({"model.py": "'Why.'\n\ndef f():  # how\n    'What.'\n    return (1)\n"}, ["model.py"], False),
        ({"model.py": "def f(): return 2"}, [], False),
        ({"plot.py": "2"}, ["model.py"], False),
        ({"new.py": "2"}, ["model.py", "new.py"], False),
        ({"plot.py": "2"}, None, True),  # its ranks have not told us
    ],
)
def test_jobs_differ_only_in_the_meaning_of_files_that_both_imported(tmp_path, keep, edits, imports, differs):
    files = {"train.py": "import model", "model.py": "def f(): return 1", "plot.py": "1"}
    script, sweep_dir, versions = str(tmp_path / "project/train.py"), tmp_path / "sweep", CodeVersions()
    old = job_with(keep(files, script=script), None if imports is None else ["model.py"])
    new = job_with(keep(files | edits, script=script), imports, started_at=1)
    labels = versions.labels([(sweep_dir, old), (sweep_dir, new)])
    assert old.code != new.code and (labels[old] != labels[new]) == differs
    assert versions.stale(sweep_dir, [old, new]) == [old] * differs


@pytest.mark.parametrize("mode, is_private", [(0o644, False), (0o640, True)])
def test_the_archive_is_private_unless_everyone_may_read_each_source(tmp_path, keep, mode, is_private):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # `tmp_path` is in a private folder
        (project := Path(name)).chmod(0o755)
        for file, file_mode in [("train.py", 0o644), ("keys.py", mode)]:
            (project / file).touch()
            (project / file).chmod(file_mode)
        archive = code_file(tmp_path / "sweep", keep({"train.py": "", "keys.py": ""}, project).code)
    (usual := tmp_path / "usual").touch()
    assert archive.stat().st_mode & 0o777 == (0o600 if is_private else usual.stat().st_mode & 0o777)


def test_two_scripts_of_one_project_are_different_code(tmp_path, keep):
    files = {"train.py": "1", "baseline.py": "2"}
    assert (
        keep(files, script=f"{tmp_path}/project/train.py").code
        != keep(files, script=f"{tmp_path}/project/baseline.py").code
    )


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
