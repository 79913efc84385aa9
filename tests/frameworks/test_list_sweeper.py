"""hydra-list-sweeper on our launcher, and its recipe in docs/recipes.md."""

from ddp_launcher import load_results
from manual import Reader


def test_pair_values(app):
    reader = Reader(app)
    reader.follow("Setup")
    reader.follow("Pair values")
    jobs = [(job["seed"], job["optimizer"], job["lr"]) for job in load_results(app.folder / "pairs")]
    assert jobs == [(0, "SGD", 0.1), (0, "Adam", 0.3), (1, "SGD", 0.1), (1, "Adam", 0.3)]


def test_a_failed_job_fails_the_sweep(app):
    app.write("return cfg.x / cfg.y", config="{x: 1, y: 1}")
    app.run("hydra/sweeper=list", "+hydra.sweeper.list_params={x:[1,6],y:[0,2]}", code=1)
    assert app.statuses() == ["failed", "done"] and app.values()[1] == 3
