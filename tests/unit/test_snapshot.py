"""The configs that a Slurm allocation reads are those of the submission."""

import os
import sys
import time

import hydra
import pytest
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from omegaconf import OmegaConf

from ddp_launcher.errors import LauncherError
from ddp_launcher.program import snapshot, sources
from ddp_launcher.protocol.program import Sources

FILES = {
    "conf/config": "defaults:\n- ../common/base@_here_\n- ../common/model@model: small\n- _self_\n",
    "conf/data": "folders:\n- ../images\n",
    "common/base": "defaults:\n- '../../team/site@_here_'\n- _self_\nbase: old\n",
    "../team/site": "site: old\n",
    "common/model/small": "name: small\n",
    "common/model/large": "name: large\n",
    "other/unnamed": "word: old\n",
    **{f"conf/many/n{number}": "word: old\n" for number in range(2001)},
}


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Gives a function that edits some files after the submission, and then composes as the allocation does."""
    project = tmp_path / "project"
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / f"{name}.yaml").write_text(text)
    (project / "common/base.yaml").chmod(0o600)
    monkeypatch.setattr(sources, "capture_sources", lambda: Sources({}, time.time()))
    # `restore` changes these for good.
    monkeypatch.setattr(ConfigRepository, "initialize_sources", ConfigRepository.initialize_sources)
    monkeypatch.setattr(FileConfigSource, "load_config", FileConfigSource.load_config)
    for name in ("meta_path", "path", "orig_argv"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    root = str(project / "conf")
    config = OmegaConf.create({"hydra": {"runtime": {"config_sources": [{"schema": "file", "path": root}]}}})
    snapshot.take_snapshot(config, tmp_path / "copies").restore()

    def compose(*overrides, edited=(), config_name="config"):
        for name in edited:
            (path := project / f"{name}.yaml").write_text("edited: true")
            os.utime(path, (time.time() + 1,) * 2)  # a file's clock is coarse
        with hydra.initialize_config_dir(root, version_base="1.3"):
            return OmegaConf.to_container(hydra.compose(config_name, list(overrides)))

    return compose


@pytest.mark.skipif(not hydra.__version__.startswith("1.3"), reason="later defaults lists refuse ../")
def test_configs_above_the_config_folder_are_copied(submit, tmp_path):
    edited = ["conf/config", "common/base", "../team/site", "common/model/small"]
    assert submit(edited=edited) == {"site": "old", "base": "old", "model": {"name": "small"}}
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("copies/**/common/base.yaml")] == [0o600]


@pytest.mark.parametrize("name, file", [("many/n7", "conf/many/n7"), ("../other/unnamed", "other/unnamed")])
def test_a_config_that_was_not_copied_is_refused_once_it_is_edited(submit, name, file):
    assert "'word': 'old'" in str(submit(config_name=name))
    with pytest.raises(LauncherError, match=f"{file}.yaml has changed since the sweep was submitted"):
        submit(config_name=name, edited=[file])
