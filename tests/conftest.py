import pytest
from hydra.core.plugins import Plugins
from hypothesis import settings

from harness import ROOT, App

Plugins.instance()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marker
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(ROOT / "tests/unit"):
            item.add_marker("quick")


@pytest.fixture
def app(tmp_path):
    """Every test that runs an app also checks that it leaves no process."""
    app = App(tmp_path)
    yield app
    app.assert_nothing_left()
