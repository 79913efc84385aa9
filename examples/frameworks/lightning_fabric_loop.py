"""Lightning Fabric."""

import os
from pathlib import Path

import hydra
import torch
import toy
from hydra.core.hydra_config import HydraConfig
from lightning.fabric import Fabric
from lightning.fabric.utilities import rank_zero_only


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    rank_zero_only(print)("only on rank 0")
    devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    fabric = Fabric(strategy="ddp", devices=devices, num_nodes=nodes)
    fabric.launch()
    model = torch.nn.Linear(4, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), cfg.lr))
    loss = toy.fit(model, optimizer, toy.loader(), fabric.backward)
    fabric.save(Path(HydraConfig.get().runtime.output_dir, "checkpoints", "last.ckpt"), {"model": model})
    toy.report(cfg.lr, model.parameters())
    return loss


if __name__ == "__main__":
    main()
