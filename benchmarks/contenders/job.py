"""The job that every contender runs: a linear model under DDP, for 10 steps."""

import os
from pathlib import Path

import torch
import torch.distributed as dist


def train(index):
    """Needs a process group. Rank 0 leaves its loss in $RESULTS."""
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001 * (1 + index % 64))
    inputs = torch.randn(16, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    for _ in range(10):
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        Path(os.environ["RESULTS"], str(index)).write_text(repr(loss.item()))


def run(index, **group):
    dist.init_process_group("gloo", **group)
    train(index)
    dist.destroy_process_group()


def run_rank(rank, index):
    """For contenders that set no variables. Their users work out a port from the job's number."""
    run(index, init_method=f"tcp://127.0.0.1:{25000 + index}", rank=rank, world_size=2)
