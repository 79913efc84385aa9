"""What a new user does first, with a real DDP model. `make test-matrix` runs it on every Python and torch."""

import re
import shlex

import pytest

from harness import HYDRA_DDP, ROOT

pytestmark = pytest.mark.matrix

TRAIN = """
    import ddp_launcher
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    torch.nn.init.ones_(model.module.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=cfg.lr)
    for step in range(3):
        optimizer.zero_grad()
        (model(torch.ones(1)) * (1 + 2 * RANK)).sum().backward()  # the ranks' mean gradient is 2
        optimizer.step()
        ddp_launcher.log_metrics({"weight": model.module.weight}, step=step)
    note(is_warm=WAS_PRELOADED)
    dist.destroy_process_group()
    return model.module.weight.item()
"""
TOP = "WAS_PRELOADED = 'torch._dynamo' in sys.modules"


def test_the_readmes_first_command_and_a_resume(app):
    command = shlex.split(re.search(r"```bash\n(.*)", (ROOT / "README.md").read_text())[1])
    app.write(TRAIN, top=TOP, config="lr: 1.0", torch=True).script.rename(app.folder / "train.py")
    output = app.spawn([*HYDRA_DDP, *command[1:]]).wait().output
    (app.sweep_dir,) = app.folder.glob("multirun/*/*")
    assert app.values() == pytest.approx([1 - 6 * 0.1, 1 - 6 * 0.01]) and app.facts("is_warm") == [True] * 4
    assert not re.search(r"Going on without|libuv|Warning", output), output
    app.spawn([*HYDRA_DDP, "resume", app.sweep_dir, "lr=0.1,0.01,0.2"]).wait()
    assert app.statuses() == ["done"] * 3 and len(app.notes()) == 6


def test_a_pruned_search(app):
    app.write(TRAIN, top=TOP, config="lr: 1.0", torch=True)
    pruner = "{_target_:optuna.pruners.ThresholdPruner,upper:0.9}"  # which a rate below 0.05 does not reach at step 0
    search = {"metric": "weight", "n_trials": 4, "seed": 0, "pruner": pruner}
    words = [f"hydra.sweeper.{name}={value}" for name, value in search.items()]
    app.spawn(app.run_command("--nproc-per-node 2", "hydra/sweeper=ddp_optuna", "lr=0.01,0.1", *words)).wait()
    endings = {(record["overrides"][0], record["status"]) for record in app.records()}
    assert endings == {("lr=0.01", "pruned"), ("lr=0.1", "done")}
    assert "lr: 0.1" in (app.sweep_dir / "optimization_results.yaml").read_text()
