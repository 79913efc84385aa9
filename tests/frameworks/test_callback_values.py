"""What the `LogMetrics` callbacks record and ask the pruner about, with real Trainers in this process."""

import importlib
import os
import pickle
from collections import defaultdict

import pytest

from ddp_launcher.protocol.metrics import Batch, CollectionPlan
from ddp_launcher.rank.metrics import log as metrics
from ddp_launcher.rank.metrics.collector import Collector


class Recorder:
    """Stands in for a rank's `MetricsLog`."""

    def __init__(self):
        self.pid, self.curves, self.asked = os.getpid(), defaultdict(list), defaultdict(list)
        self.batches = []
        self.collector = Collector(
            CollectionPlan(is_on=True), lambda: True, lambda: True, self.collect, self.ask_pruner
        )

    def collect(self, batch):
        assert isinstance(batch, Batch), batch
        self.batches.append(batch)
        for row in batch.rows:
            self.log(row.values, row.step, asks_pruner=False)

    def log(self, values, step, asks_pruner):
        assert not asks_pruner and type(step) is int
        for name, value in values.items():
            self.curves[name].append((step, float(value)))

    def ask_pruner(self, values, step):
        for name in values:
            self.asked[name].append(step)

    def steps(self, name):
        return [step for step, _ in self.curves[name]]


@pytest.fixture
def seen(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(metrics, "current", Recorder())
    return metrics.current


def lightning_parts(step="auto", batch_size=1, callbacks=(), **options):
    """A Trainer, a module whose `loss` is the number of updates so far, and 8 rows."""
    import lightning
    import torch

    from ddp_launcher.integrations.lightning import LogMetrics

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.log("loss", float(self.global_step))

        def test_step(self, batch):
            self.log_dict({"loss": -1.0, "test/acc": 0.5})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[LogMetrics(step), *callbacks], **quiet | options)
    return trainer, Model(), torch.utils.data.DataLoader(torch.ones(8, 1), batch_size)


def test_lightning_keeps_values_from_outside_training_apart(seen):
    trainer, model, data = lightning_parts(max_epochs=2)
    trainer.validate(model, data)
    trainer.fit(model, data, data)
    trainer.validate(model, data)
    trainer.test(model, data)
    assert seen.curves == {
        "validate/loss": [(0, 0)],
        "loss": [(0, 8), (1, 16)],
        "validate_2/loss": [(1, 16)],
        "test/loss": [(1, -1)],
        "test/acc": [(1, 0.5)],
    }
    assert seen.asked == {"loss": [0]}


@pytest.mark.parametrize(
    "options, steps, asked",
    [
        ({"max_epochs": 3, "batch_size": 4, "accumulate_grad_batches": 2}, [0, 1, 2], [0, 1]),
        ({"max_epochs": 2, "val_check_interval": 0.5}, [50, 100, 150, 200], [50, 100, 150]),
        ({"max_epochs": 2, "val_check_interval": 0.5, "batch_size": 4}, [50, 100, 150, 200], [50, 100, 150]),
        ({"max_epochs": 1, "val_check_interval": 0.5, "limit_train_batches": 7}, [50, 100], [50, 100]),
        ({"max_epochs": 1, "val_check_interval": 2, "batch_size": 2}, [50, 100], [50]),
        ({"max_steps": 8, "accumulate_grad_batches": 2}, [4, 8], [4]),
        ({"max_epochs": 2, "step": "step"}, [8, 16], [8]),
        ({"max_epochs": 2, "val_check_interval": 3, "step": "epoch"}, [0, 0, 1, 1], [1, 1]),
    ],
    ids=str,
)
def test_lightning_steps(seen, options, steps, asked):
    trainer, model, data = lightning_parts(**options)
    trainer.fit(model, data, data)
    assert (seen.steps("loss"), seen.asked["loss"]) == (steps, asked)


def test_lightning_with_early_stopping_and_two_validation_sets(seen):
    from lightning.pytorch.callbacks import EarlyStopping

    trainer, model, data = lightning_parts(max_epochs=9, callbacks=[EarlyStopping("loss/dataloader_idx_1", patience=1)])
    trainer.fit(model, data, [data, data])
    for name in ("loss/dataloader_idx_0", "loss/dataloader_idx_1"):
        assert (seen.steps(name), seen.asked[name]) == ([0, 1], [0])


def test_lightning_goes_on_from_a_checkpoint(seen):
    for epochs, checkpoint in [(1, None), (3, "last.ckpt"), (3, "last.ckpt")]:
        trainer, model, data = lightning_parts(max_epochs=epochs)
        trainer.fit(model, data, data, ckpt_path=checkpoint)
        trainer.save_checkpoint("last.ckpt")
    trainer.test(model, data)  # this Trainer had nothing left to train, and never logged `loss`
    assert (seen.curves["loss"], seen.asked["loss"]) == ([(0, 8), (1, 16), (2, 24)], [1])


@pytest.mark.parametrize("monitor, best_by", [("loss", {"loss": "loss"}), ("step", {}), (None, {})])
def test_lightning_says_by_what_it_keeps_its_best_model(seen, monitor, best_by):
    from lightning.pytorch.callbacks import ModelCheckpoint

    callbacks = [ModelCheckpoint(monitor=monitor)]
    trainer, model, data = lightning_parts(max_epochs=1, callbacks=callbacks, enable_checkpointing=True)
    trainer.fit(model, data, data)
    assert {name: by for batch in seen.batches for name, by in batch.best_by.items()} == best_by


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_finds_our_callback_only_in_a_sweep_and_counts_a_value_once(seen, monkeypatch, package):
    import torch

    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def test_step(self, batch):
            self.log("test_acc", 0.5)

    options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False}
    outside = len(lightning.Trainer(**options).callbacks)
    monkeypatch.setenv("DDP_JOB_NUM", "0")
    assert len(pickle.loads(pickle.dumps(lightning.Trainer(**options))).callbacks) == outside + 1
    shared = [lightning.Callback()]  # to which each Trainer appends
    for _ in range(2):
        trainer = lightning.Trainer(callbacks=shared, **options)
    trainer.test(Model(), torch.utils.data.DataLoader(torch.ones(1, 1)))
    assert seen.curves == {"test_acc": [(0, 0.5)]}
    assert Batch() in seen.batches  # a sign of life


def transformers_trainer(step="auto", batch_size=4, **options):
    """Its evaluation's loss is the rows' label: 1 in the validation set. An epoch has 8 rows."""
    import torch
    from transformers import Trainer, TrainingArguments

    from ddp_launcher.integrations.transformers import LogMetrics

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def forward(self, labels):
            return {"loss": self.weight.sum() * 0 + labels.float().mean()}

    validation = options.pop("validation", rows(1))
    options = {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "no", **options}
    arguments = TrainingArguments(
        "out", use_cpu=True, report_to=[], per_device_train_batch_size=batch_size, prediction_loss_only=True, **options
    )
    return Trainer(Model(), arguments, train_dataset=rows(0), eval_dataset=validation, callbacks=[LogMetrics(step)])


def rows(label):
    return [{"labels": label}] * 8


def test_transformers_keeps_values_from_outside_training_apart(seen):
    trainer = transformers_trainer(eval_on_start=True, load_best_model_at_end=True, save_strategy="epoch")
    trainer.train()
    trainer.evaluate(rows(7))
    trainer.evaluate(rows(8), metric_key_prefix="test")
    trainer.predict(rows(9))
    assert {name: curve for name, curve in seen.curves.items() if name.endswith("loss")} == {
        "evaluate/eval_loss": [(0, 1)],
        "eval_loss": [(1, 1), (2, 1)],
        "train_loss": [(200, 0)],
        "evaluate_2/eval_loss": [(200, 7)],
        "test_loss": [(200, 8)],
        "predict/test_loss": [(200, 9)],
    }
    assert seen.asked["eval_loss"] == [1]
    assert {batch.best_by.get("eval_runtime") for batch in seen.batches} == {None, "eval_loss"}


@pytest.mark.parametrize(
    "options, steps, asked",
    [
        ({"batch_size": 1, "gradient_accumulation_steps": 3}, [1, 2], [1]),
        ({"eval_strategy": "steps", "eval_steps": 1}, [50, 100, 150, 200], [50, 100, 150]),
        ({"eval_strategy": "steps", "eval_steps": 0.25, "batch_size": 1}, [50, 100, 150, 200], [50, 100, 150]),
        ({"max_steps": 4}, [2, 4], [2]),
        ({"step": "step"}, [2, 4], [2]),
        ({"eval_strategy": "steps", "eval_steps": 1, "step": "epoch"}, [0, 1, 1, 2], [1, 1]),
    ],
    ids=str,
)
def test_transformers_steps(seen, options, steps, asked):
    transformers_trainer(**options).train()
    assert (seen.steps("eval_loss"), seen.asked["eval_loss"]) == (steps, asked)


def test_transformers_goes_on_from_a_checkpoint_with_two_validation_sets(seen):
    options = {"save_strategy": "epoch", "validation": {"a": rows(1), "b": rows(2)}}
    transformers_trainer(num_train_epochs=1, **options).train()
    transformers_trainer(num_train_epochs=3, eval_on_start=True, **options).train(resume_from_checkpoint=True)
    assert (seen.curves["eval_b_loss"], seen.asked["eval_a_loss"]) == ([(1, 2), (2, 2), (3, 2)], [2])


def test_an_unknown_unit_is_refused():
    with pytest.raises(ValueError, match=r"step='batch'\) is not valid. Use auto, epoch or step"):
        lightning_parts("batch")
