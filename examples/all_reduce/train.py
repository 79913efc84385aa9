"""The smallest distributed job. It runs under torchrun as it is.

python examples/all_reduce/train.py -m hydra/launcher=ddp hydra.launcher.nproc_per_node=2 scale=1,10
"""

import logging
import socket

import hydra
import torch
import torch.distributed as dist

log = logging.getLogger(__name__)


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    dist.init_process_group("gloo")
    total = torch.tensor(cfg.scale * (dist.get_rank() + 1))
    dist.all_reduce(total)
    log.info(f"rank {dist.get_rank()} of {dist.get_world_size()} on {socket.gethostname()}: sum {total.item()}")
    dist.destroy_process_group()
    return total.item()


if __name__ == "__main__":
    main()
