"""A two-rank Lightning job: a linear model for 8 steps."""

import os
from pathlib import Path

import lightning
import torch
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr, self.layer = lr, torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


def run(index, **group):
    if group:  # in a bare fork, which has to do by hand what torchrun would
        rank, rank_zero_only.rank = str(group["rank"]), group["rank"]
        os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE="2", TORCHELASTIC_RUN_ID="floor")
        torch.distributed.init_process_group("gloo", **group)
    torch.manual_seed(0)
    model = Model(0.001 * (1 + index))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(strategy="ddp", devices=2, max_epochs=2, **quiet)
    trainer.fit(model, DataLoader(torch.randn(64, 8), batch_size=8))
    if trainer.is_global_zero:
        Path(os.environ["RESULTS"], str(index)).write_text(repr(model.layer.weight.sum().item()))
