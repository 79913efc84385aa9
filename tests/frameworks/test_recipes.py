"""What the manual says of Lightning, Accelerate and coverage.py, on the real libraries."""

import json
import signal
import sys

import pytest

from harness import BOTH_PATHS, settings

LIGHTNING = """
import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

QUIET = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)

class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=2)
"""


@pytest.fixture(autouse=True)
def on_loopback(app):
    app.env.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", DO_NOT_TRACK="true")


def test_lightning_installs_its_handler_for_slurms_warning(app):
    app.write(
        """
        class Looking(lightning.Callback):
            def on_train_start(self, trainer, model):
                handlers = getattr(signal.getsignal(signal.SIGUSR1), "signal_handlers", [])
                note(handlers=[handler.__name__ for handler in handlers])

        lightning.Trainer(plugins=[SLURMEnvironment()], callbacks=[Looking()], max_epochs=1, **QUIET).fit(Regression())
        """,
        top=LIGHTNING,
        torch=True,
    )
    slurm = {"SLURM_JOB_ID": "5", "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
    app.run(env=slurm, nproc_per_node=1)
    assert app.facts("handlers") == [["_slurm_sigusr_handler_fn"]]


def test_lightnings_ddp_spawn_fails_with_the_childs_error_and_the_cure(app):
    # The first child would train alone, and gloo now and then aborts a process at its end. That error could come first.
    waiting = "class Waiting(Regression):\n    def setup(self, stage):\n        signal.pause()\n"
    task = 'lightning.Trainer(strategy="ddp_spawn", devices=2, max_epochs=1, **QUIET).fit(Waiting())'
    app.write(task, top=LIGHTNING + waiting, torch=True).run(nproc_per_node=1, code=1)
    (failure,) = (path.read_text() for path in app.sweep_dir.rglob("failure.txt"))
    assert "RuntimeError: This rank starts ranks of its own" in failure.splitlines()[0], failure
    assert "in setup_distributed" in failure, failure  # a frame of the child's
    assert "strategy=ddp" in failure and "nproc_per_node" in failure, failure


@pytest.mark.parametrize("options, warnings", [("", 1), ("cpu=True", 0)])
def test_an_accelerator_whose_ranks_train_alone_draws_one_warning(app, options, warnings):
    app.write(
        f"""
        accelerator = Accelerator({options})
        model = torch.nn.Linear(4, 1)
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), cfg.lr))
        accelerator.backward(model(torch.randn(8, 4)).square().mean())
        optimizer.step()
        """,
        top="from accelerate import Accelerator",
        torch=True,
    )
    output = app.run("+lr=0.1,0.01", nproc_per_node=2)
    assert output.count("did not train in it") == warnings, output


def test_an_interrupted_lightning_job_continues_from_its_checkpoint(app):
    app.write(
        """
        class Pausing(lightning.Callback):
            def on_train_epoch_start(self, trainer, model):
                note(epoch=trainer.current_epoch)

            def on_train_batch_start(self, trainer, *_):
                if trainer.current_epoch == 2 and not (HERE / "resumed").exists():
                    note(paused=True)
                    while not trainer.received_sigterm:
                        time.sleep(0.01)

        folder = Path(HydraConfig.get().runtime.output_dir)
        saving = ModelCheckpoint(folder, save_last=True)
        trainer = lightning.Trainer(strategy="ddp", devices=2, callbacks=[saving, Pausing()], max_epochs=4, **QUIET)
        last = folder / "last.ckpt"
        trainer.fit(Regression(), ckpt_path=last if last.exists() else None)
        return trainer.global_step
        """,
        top=LIGHTNING,
        torch=True,
    )
    first = app.start(nproc_per_node=2)
    app.wait_for_notes(2, "paused")
    first.process.send_signal(signal.SIGTERM)
    first.wait(128 + signal.SIGTERM)
    assert app.statuses() == ["interrupted"], first.output
    assert app.facts("epoch") == [0, 1, 2] * 2

    app.forget_notes()
    app.touch("resumed")
    app.run(nproc_per_node=2, resume=True)
    assert app.facts("epoch") == [2, 3] * 2
    assert (app.statuses(), app.values()) == (["done"], [8])


@BOTH_PATHS
@pytest.mark.parametrize("form", ["plugin", "run"])
def test_coverage_measures_the_lines_of_each_rank(app, form, start_method):
    app.write(
        """
        if RANK == 0:
            note(line=sys._getframe().f_lineno)
        elif RANK == 1:
            note(line=sys._getframe().f_lineno)
        else:
            never_reached()
        note(warm="ddp_launcher.node.fork_server.forked" in sys.modules)
        """,
        torch=start_method == "warm",  # a forked rank ends differently once torch is preloaded
    )
    app.file(".coveragerc", "[run]\nsource = .\npatch = subprocess\n")
    if form == "plugin":
        command = app.command(nproc_per_node=2, start_method=start_method)[1:]
    else:
        command = ["-m", "ddp_launcher", "run", "--nproc-per-node", 2, app.script, *settings(start_method=start_method)]
    coverage = [sys.executable, "-m", "coverage"]
    output = app.spawn([*coverage, "run", *command]).wait().output
    for step in ("combine", "json"):
        app.spawn([*coverage, step]).wait()
    measured = json.loads((app.folder / "coverage.json").read_text())["files"]["app.py"]
    first, second = app.facts("line")
    assert {first, second} <= set(measured["executed_lines"]), output
    assert second + 2 in measured["missing_lines"]
    assert app.facts("warm") == [start_method == "warm"] * 2, output
