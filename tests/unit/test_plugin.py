"""Choosing the launcher, kinds of apps, and what stays as under the basic launcher."""

from types import SimpleNamespace

import pytest

from ddp_launcher.program import sources


def test_an_unsupported_system_is_told_so(monkeypatch):
    from hydra_plugins.hydra_ddp_launcher import launcher

    monkeypatch.setattr(launcher, "os", SimpleNamespace(name="nt"))
    with pytest.raises(Exception, match="runs on Linux and macOS"):
        launcher.DDPLauncher().setup(hydra_context=None, task_function=None, config=None)


def test_modules_are_found_behind_a_large_folder_of_data(tmp_path):
    for name in [*(f"data/train/n{number}" for number in range(2100)), "src/models/nets/blocks"]:
        (tmp_path / name).mkdir(parents=True)
    (module := tmp_path / "src/models/nets/blocks/block.py").touch()
    assert list(sources._find_modules([str(tmp_path)])) == [str(module)]
