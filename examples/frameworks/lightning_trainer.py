"""Lightning's Trainer. It sees torchrun's variables, and starts no processes of its own."""

import os

import hydra
import lightning
import torch
import toy
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.utilities import rank_zero_only


class Regression(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.layer(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    rank_zero_only(print)("only on rank 0")
    model = Regression(cfg.lr)
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        default_root_dir=HydraConfig.get().runtime.output_dir,
        max_epochs=2,
    )
    trainer.fit(model, toy.loader())
    toy.report(cfg.lr, model.parameters())


if __name__ == "__main__":
    main()
