"""Accelerate."""

import hydra
import torch
import toy
from accelerate import Accelerator


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    # Without a GPU it forms a group only if it is told cpu=True.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = torch.nn.Linear(4, 1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), cfg.lr), toy.loader())
    loss = toy.fit(model, optimizer, loader, accelerator.backward)
    toy.report(cfg.lr, model.parameters())
    accelerator.end_training()
    return loss


if __name__ == "__main__":
    main()
