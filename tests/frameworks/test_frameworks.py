"""The examples, on the real libraries."""

import re

import pytest
from omegaconf import OmegaConf

from harness import ROOT

EXAMPLES = [
    "lightning_trainer",
    "lightning_fabric_loop",
    "accelerate_loop",
    "transformers_trainer",
    "fsdp2",
    "zen_task",
]


def assert_each_job_trained_one_model(output, jobs):
    pattern = r"\[job (\d+) rank (\d+)\] .* lr=(\S+) data=(\S+) weights=(\S+)"
    reports = sorted(re.findall(pattern, output))
    assert [report[:2] for report in reports] == [(str(job), rank) for job in range(jobs) for rank in "01"], output
    assert output.count("weights=") == 2 * jobs
    for (*_, lr_0, data_0, weights_0), (*_, lr_1, data_1, weights_1) in zip(reports[::2], reports[1::2], strict=True):
        assert (lr_0, weights_0) == (lr_1, weights_1)
        assert data_0 != data_1
    assert len({report[4] for report in reports}) == jobs
    assert "none formed a process group" not in output
    assert "cold" not in output


@pytest.mark.parametrize("name", EXAMPLES)
def test_two_jobs_of_two_ranks(app, name):
    app.script = ROOT / f"examples/frameworks/{name}.py"
    output = app.run("lr=0.1,0.01", launcher=None, n_jobs=2)
    assert_each_job_trained_one_model(output, 2)
    if "lightning" in name:
        assert sorted(re.findall(r"\[(.*)\] only on rank 0", output)) == ["job 0 rank 0", "job 1 rank 0"]
        folders = sorted(path.relative_to(app.sweep_dir).parts[0] for path in app.folder.rglob("checkpoints"))
        assert folders == ["0", "1"]


def test_preloaded_lightning_and_torchmetrics_know_their_rank(app):
    top = """
        from lightning.pytorch.utilities import rank_zero_only
        from torchmetrics.utilities.prints import rank_zero_only as of_metrics
        note(seen=[rank_zero_only.rank, of_metrics.rank])
    """
    output = app.spawn(app.write("pass", top=top).run_command("--nproc-per-node 2")).wait().output
    assert app.facts("seen")[1:] == [[0, 0], [1, 1]]
    assert "cold" not in output and "Each rank imports" not in output


def test_optuna_example(app):
    app.script = ROOT / "examples/frameworks/optuna_search.py"
    output = app.run("hydra.sweeper.n_trials=2", launcher=None, n_jobs=2)
    assert_each_job_trained_one_model(output, 2)
    assert OmegaConf.load(app.sweep_dir / "optimization_results.yaml").best_value == min(app.values())


def test_a_fabric_that_forms_no_group_draws_the_warning(app):
    app.write("Fabric().launch()", top="from lightning.fabric import Fabric")
    assert "none formed a process group" in app.run(nproc_per_node=2)


def test_a_decorator_that_calls_hydras_entry_point_as_nemos_does(app):
    app.write("note()").file(
        "runner.py",
        """
        import functools
        from hydra._internal.utils import _run_hydra, get_args_parser

        def hydra_runner(task):
            @functools.wraps(task)
            def wrapper():
                parser = get_args_parser()
                _run_hydra(parser.parse_args(), parser, task, config_path=".", config_name="config")
            return wrapper
        """,
    )
    app.script.write_text(re.sub(r"@hydra.main.*", "import runner\n@runner.hydra_runner", app.script.read_text()))
    app.run("+x=1,2", nproc_per_node=2)
    assert app.facts("rank") == [0, 1, 0, 1]
