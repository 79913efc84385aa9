"""Trains for some seconds, leaves the time of each step, and stays until the file `go` exists."""

import json
import os
import time
from pathlib import Path

import hydra
import torch
import torch.distributed as dist


@hydra.main(version_base="1.3")
def main(cfg):
    results = Path(os.environ["RESULTS"])
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in "123")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    scalars = [f"train/scalar_{number}" for number in range(cfg.get("scalars", 0) if dist.get_rank() == 0 else 0)]
    if scalars:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter("board")
    (results / "started").touch()
    times, is_over = [], torch.tensor(0)
    while not is_over:
        for _ in range(20):
            start = time.perf_counter()
            optimizer.zero_grad()
            model(torch.ones(128, 256)).square().mean().backward()
            optimizer.step()
            for name in scalars:
                writer.add_scalar(name, start, len(times))
            times.append(time.perf_counter() - start)
        dist.broadcast(is_over.fill_(sum(times) >= cfg.seconds), 0)  # so that all ranks stop at the same step
    (results / f"rank{dist.get_rank()}").write_text(json.dumps(times))
    while cfg.hold and not (results / "go").exists():
        time.sleep(0.1)
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
