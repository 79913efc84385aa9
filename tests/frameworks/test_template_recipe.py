"""The Lightning recipe of docs/recipes.md, block by block."""

import shutil

from ddp_launcher import load_results
from harness import ROOT
from manual import LUCK, Reader


def test_bring_over_a_lightning_template_project(app):
    generated = shutil.ignore_patterns("logs")
    shutil.copytree(ROOT / "examples/lightning_template", app.folder, ignore=generated, dirs_exist_ok=True)
    reader = Reader(app)
    reader.varying = LUCK
    reader.follow("Bring over a Lightning template project")
    sweep = app.folder / "logs/search"
    jobs = load_results(sweep)
    done = [job for job in jobs if job["status"] != "pruned"]
    assert len(jobs) == 4 and {job["status"] for job in done} == {"done"}
    assert (jobs[0]["model.lr"], jobs[0]["data.batch_size"]) == (0.1, 32)
    assert all(job["value"] == job["val/acc"] for job in done)
    assert max(job["test/acc"] for job in done) > 0.7
    assert {job["folder"] for job in done} <= {path.parents[1].name for path in sweep.rglob("*.ckpt")}
    assert reader.output.count("All distributed processes registered. Starting with 2 processes") == 4
