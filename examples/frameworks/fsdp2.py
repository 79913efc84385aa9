"""FSDP2 on a DeviceMesh: each rank holds a shard of the weights."""

import os

import hydra
import torch
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1)), mesh=mesh)
    loss = toy.fit(model, torch.optim.SGD(model.parameters(), cfg.lr), toy.loader())
    toy.report(cfg.lr, [weight.full_tensor() for weight in model.parameters()])
    return loss


if __name__ == "__main__":
    main()
