import hydra
import torch
import torch.distributed as dist
from observe import see


def total(value):
    tensor = torch.tensor(value)
    dist.all_reduce(tensor)
    return tensor.item()


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(task=total(cfg.seed + dist.get_rank()))
    return "ignored by Hydra"


if __name__ == "__main__":
    dist.init_process_group("gloo")
    see(rank=dist.get_rank(), size=dist.get_world_size(), before=total(1))
    see(returned=main())
    see(after=total(10 + dist.get_rank()))
    dist.destroy_process_group()
    see(is_initialized=dist.is_initialized())
