"""docs/recipes.md, block by block. Its Lightning recipe is in tests/frameworks."""

import csv

import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from manual import Reader


@pytest.fixture
def reader(app):
    reader = Reader(app)
    reader.follow("Setup")
    return reader


def test_compare_methods_over_seeds_and_free_the_disk(app, reader):
    reader.follow("Compare methods over seeds")
    means = list(csv.DictReader((app.folder / "means.csv").read_text().splitlines()))
    assert [(row["optimizer"], row["n"]) for row in means] == [("SGD", "5"), ("Adam", "5"), ("RMSprop", "5")]
    assert (app.folder / "compare/report.html").is_file()
    reader.follow("Results", "docs/results.md")

    jobs = load_results(app.folder / "compare")
    reader.follow("Free the disk")
    best = sorted(jobs, key=lambda job: job["val_loss"])[:2]
    assert {path.parent.name for path in app.folder.rglob("last.pt")} == {job["folder"] for job in best}
    assert load_results(app.folder / "compare") == jobs


@pytest.mark.quick
def test_search_then_confirm_the_winner(app, reader):
    # What Optuna draws depends on its version, and on the order in which jobs end.
    reader.varying = ["optimizer=.*? lr=", "lr=", "the lead is real|on these runs, it is tied.*[^.]"]
    reader.follow("Search, then confirm the winner")
    jobs = load_results(app.folder / "search")
    assert {job["status"] for job in jobs[:12]} == {"done", "pruned"} and len(jobs) == 22
    winner = OmegaConf.load(app.folder / "search/optimization_results.yaml")
    runs = [jobs[number] for number in winner.best_jobs]
    assert [job["seed"] for job in runs] == [100, 101, 102, 103, 104]
    assert winner.best_value == pytest.approx(sum(job["val_loss"] for job in runs) / 5)
    assert winner.interval[0] < winner.best_value < winner.interval[1]
