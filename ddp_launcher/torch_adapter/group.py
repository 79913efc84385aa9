"""Forming the default process group. Importing this module imports torch."""

from typing import Any

import torch
import torch.distributed as dist


def form_group(backend: str, device: int | None, **options: Any) -> None:
    """Select the device, if torch can use one, and join the group unless this process already has."""
    on_gpu = device is not None and torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(device)
    if backend == "auto":
        backend = "nccl" if on_gpu else "gloo"
    if not dist.is_initialized():
        dist.init_process_group(backend, **options)
