"""The Lightning recipe of docs/recipes.md, block by block."""

import shutil

from ddp_launcher import load_results
from harness import ROOT
from manual import Reader


def test_bring_over_a_lightning_template_project(app):
    generated = shutil.ignore_patterns("logs")
    shutil.copytree(ROOT / "examples/lightning_template", app.folder, ignore=generated, dirs_exist_ok=True)
    reader = Reader(app)
    reader.follow("Bring over a Lightning template project")
    sweep = app.folder / "logs/search"
    jobs = load_results(sweep)
    assert [job["status"] for job in jobs] == ["done"] * 4
    assert all(job["value"] == job["val/acc"] for job in jobs)
    assert max(job["test/acc"] for job in jobs) > 0.8
    assert sorted(path.parents[1].name for path in sweep.rglob("*.ckpt")) == ["0", "1", "2", "3"]
    assert reader.output.count("All distributed processes registered. Starting with 2 processes") == 4
