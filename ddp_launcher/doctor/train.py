"""The doctor's script. A copy of it runs under `hydra-ddp run`, as a user's script would.

Job 0 trains with DDP. Job 1 logs a loss at which it has to be pruned.
"""

import json
import os
import time
from pathlib import Path
from typing import Any

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from torch.nn.parallel import DistributedDataParallel

from ddp_launcher import log_metrics
from ddp_launcher.compat.torch import recorder

_WATCHED_S = 3  # long enough for the launcher to read the ranks' stacks and memory


def next_job(cfg: Any, trial: Any) -> None:
    """The search's space: trial 0 is job 0, and trial 1 is job 1."""
    trial.suggest_int("+job", trial.number, trial.number)


def why_no_gpu() -> str | None:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build for the CPU raises the first
        return str(error)
    return None


def train(device: torch.device, is_bad: bool) -> float:
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        loss = model(torch.full((2, 4), dist.get_rank() / 2, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        log_metrics({"loss": loss + 1000 * is_bad}, step=step)
    weights = [torch.empty_like(model.module.weight) for _ in range(2)]
    dist.all_gather(weights, model.module.weight.detach())
    if not torch.equal(*weights):
        raise RuntimeError(f"DDP has left the two ranks with different weights: {weights}")
    return float(loss.detach())


@hydra.main(version_base="1.3")
def main(cfg: Any) -> float:
    cards = len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
    no_gpu = why_no_gpu() if cards else None
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards) if cards and not no_gpu else torch.device("cpu")
    )
    is_nccl = device.type == "cuda" and cards > 1
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if is_nccl else "gloo")
    if dist.get_rank() == 0:
        nccl = f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}" if is_nccl else None
        facts = {"backend": nccl or "gloo", "device": device.type, "no_gpu": no_gpu, "recorder": recorder.has_gloo()}
        Path(HydraConfig.get().runtime.output_dir, "facts.json").write_text(json.dumps(facts))
    loss = train(device, is_bad=cfg.job == 1)
    if dist.get_rank() == 0:  # so the other rank is seen in a collective
        time.sleep(_WATCHED_S)
    dist.barrier()
    dist.destroy_process_group()
    return loss


if __name__ == "__main__":
    main()
