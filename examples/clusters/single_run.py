"""One run, with no sweep: start it with mpirun, srun, torchrun or plain python."""

import socket

import torch
import torch.distributed as dist

import ddp_launcher

if __name__ == "__main__":
    rank, local_rank, world_size = ddp_launcher.init()
    total = torch.tensor(rank + 1, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(total)
    print(f"rank {rank} of {world_size} on {socket.gethostname()}: sum {total.item()}\n", end="")
    dist.destroy_process_group()
