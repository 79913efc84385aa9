"""The callbacks that forward a framework's metrics, with a pruner that ends the second trial."""

import pytest

from ddp_launcher.store.metrics import read_curves
from tracking import PRUNER, SEARCH

BOTH_WAYS = pytest.mark.parametrize("is_edited", [True, False], ids=["LogMetrics", "unedited"])


def search(app, framework, metric, is_edited):
    callback = f"{{_target_: ddp_launcher.integrations.{framework}.LogMetrics}}"
    app.file("config.yaml", f"callbacks: [{callback * is_edited}]")
    output = app.run(*SEARCH, f"hydra.sweeper.metric={metric}", nproc_per_node=2)
    assert "Going on without" not in output
    assert app.statuses() == ["done", "pruned"] and "Traceback" not in output
    return [read_curves(app.sweep_dir / job / "metrics.jsonl") for job in "01"]


@BOTH_WAYS
def test_lightning(app, is_edited):
    top = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)
        def training_step(self, batch):
            return self.layer(batch).sum()
        def validation_step(self, batch):
            self.log("val", 10.0 + self.current_epoch, sync_dist=True)
        def on_validation_epoch_end(self):
            if self.trainer.state.fn == "fit":
                self.logger.experiment.add_scalar("direct", 1, self.global_step)
        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    """
    task = """
        data = torch.utils.data.DataLoader(torch.ones(4, 1))
        logger = lightning.pytorch.loggers.TensorBoardLogger(HERE, str(JOB))
        options = {"logger": logger, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = list(map(instantiate, cfg.callbacks))
        trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=3, callbacks=callbacks, **options)
        trainer.fit(model := Model(), data, data)
        trainer.validate(model, data)
    """
    done, pruned = search(app.write(task, top=PRUNER + top, torch=True), "lightning", "val", is_edited)
    assert done.pop("direct") == [(2, 1), (4, 1), (6, 1)]  # and none from the sanity check
    assert done == {"val": [(0, 10), (1, 11), (2, 12)], "late": [(0, 0), (1, 1), (2, 2)], "validate/val": [(2, 13)]}
    assert pruned["val"] == done["val"][:2]


@BOTH_WAYS
def test_transformers(app, is_edited):
    task = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_positions=2, n_embd=4, n_layer=1, n_head=1))
        folder = HydraConfig.get().runtime.output_dir
        arguments = TrainingArguments(folder, max_steps=3, logging_steps=1, use_cpu=True, report_to="tensorboard")
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
        Trainer(model, arguments, train_dataset=data, callbacks=[*map(instantiate, cfg.callbacks)]).train()
    """
    top = PRUNER + "\n    from transformers import GPT2LMHeadModel, Trainer\n"
    done, pruned = search(app.write(task, top=top, torch=True), "transformers", "loss", is_edited)
    assert "train/loss" not in done  # as the Trainer names it for TensorBoard
    assert [[step for step, _ in curves["loss"]] for curves in (done, pruned)] == [[1, 2, 3], [1, 2]]
