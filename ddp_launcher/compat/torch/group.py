"""Forming the default process group. Importing this module imports torch."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import device_names

_FIRST_NCCL_FOR_MIG = (2, 31)
_MIG_ADVICE = "Use hydra.launcher.nproc_per_node=1, or whole GPUs."


def form_group(backend: str, device: int | None, **options: Any) -> None:
    """Select the device, if torch can use one, and join the group unless this process already has."""
    on_gpu = device is not None and torch.cuda.is_available()
    if device is not None and on_gpu:
        _refuse_hidden_instance(device)
        torch.cuda.set_device(device)
    if backend == "auto":
        backend = "nccl" if on_gpu else "gloo"
    if dist.is_initialized():
        return
    refuse_nccl_on_mig(backend, int(os.environ.get("WORLD_SIZE", 1)))
    # Without device_id, barrier() guesses the device and split_group() raises. But with it, NCCL refuses tensors on
    # any other device, so a rank that has several gets none.
    if device is not None and on_gpu and "nccl" in backend and torch.cuda.device_count() < 2 * _ranks_here():
        options["device_id"] = torch.device("cuda", device)
    dist.init_process_group(backend, **options)


def refuse_nccl_on_mig(backend: str, group_size: int) -> None:
    """Called in a rank that is about to form a group. torch passes on a backend that was not given as "undefined"."""
    uses_nccl = "nccl" in backend or (backend == "undefined" and dist.is_nccl_available())
    devices = device_names(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    if uses_nccl and (problem := mig_problem(devices, min(group_size, _ranks_here()))):
        raise LauncherError(problem)


def mig_problem(devices: Sequence[str], ranks: int) -> str | None:
    """Why this many NCCL ranks on one node cannot use these devices. NCCL takes a card's instances for one GPU."""
    instances = [name for name in devices if name.startswith("MIG-")]
    if ranks < 2 or not instances or _nccl_version() >= _FIRST_NCCL_FOR_MIG:
        return None
    return (
        f"NCCL before {'.'.join(map(str, _FIRST_NCCL_FOR_MIG))} cannot join {ranks} ranks on MIG instances such as "
        f"{instances[0]}. {_MIG_ADVICE} With NVIDIA driver R570 or later, the gloo backend works too."
    )


def _refuse_hidden_instance(device: int) -> None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "MIG-" in listed and device >= (count := torch.cuda.device_count()):
        raise LauncherError(
            f"This rank needs cuda:{device}, but CUDA shows only {count} of {listed}. Before driver R570 a process "
            f"sees one MIG instance, and since then one in each GPU instance. {_MIG_ADVICE}"
        )


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _nccl_version() -> tuple[int, ...]:
    return tuple(torch.cuda.nccl.version()[:2]) if dist.is_nccl_available() else ()
