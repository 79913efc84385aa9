"""The callbacks that forward a framework's metrics, with a pruner that ends the second trial."""

from ddp_launcher.store.metrics import read_curves

PRUNER = """
    import optuna
    from hydra.utils import instantiate

    class SecondTrial(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number == 1 and len(trial.intermediate_values) == 2
"""


def search(app, framework, metric):
    app.file("config.yaml", f"callback: {{_target_: ddp_launcher.integrations.{framework}.LogMetrics}}")
    settings = ["n_trials=2", f"metric={metric}", "pruner={_target_:__main__.SecondTrial}"]
    output = app.run(
        "hydra/sweeper=ddp_optuna", "+x=interval(0,1)", *(f"hydra.sweeper.{s}" for s in settings), nproc_per_node=2
    )
    assert app.statuses() == ["done", "pruned"] and "Traceback" not in output
    return [read_curves(app.sweep_dir / job / "metrics.jsonl") for job in "01"]


def test_lightning(app):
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
        def on_train_epoch_end(self):
            self.log("late", float(self.current_epoch), sync_dist=True)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    """
    task = """
        data = torch.utils.data.DataLoader(torch.ones(4, 1))
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        callbacks = [instantiate(cfg.callback)]
        trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=3, callbacks=callbacks, **options)
        trainer.fit(model := Model(), data, data)
        trainer.validate(model, data)
    """
    done, pruned = search(app.write(task, top=PRUNER + top, torch=True), "lightning", "val")
    assert done == {"val": [(0, 10), (1, 11), (2, 12)], "late": [(0, 0), (1, 1), (2, 2)], "validate/val": [(2, 13)]}
    assert pruned["val"] == done["val"][:2]


def test_transformers(app):
    task = """
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=4, n_positions=2, n_embd=4, n_layer=1, n_head=1))
        folder = HydraConfig.get().runtime.output_dir
        arguments = TrainingArguments(folder, max_steps=3, logging_steps=1, use_cpu=True, report_to="none")
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
        Trainer(model, arguments, train_dataset=data, callbacks=[instantiate(cfg.callback)]).train()
    """
    top = PRUNER + "\n    from transformers import GPT2LMHeadModel, Trainer\n"
    done, pruned = search(app.write(task, top=top, torch=True), "transformers", "loss")
    assert [[step for step, _ in curves["loss"]] for curves in (done, pruned)] == [[1, 2, 3], [1, 2]]
