"""Refusing a job that could never start."""

import os
from collections.abc import Sequence

from omegaconf import OmegaConf

from ddp_launcher.coordinator.job import Job
from ddp_launcher.errors import LauncherError
from ddp_launcher.node.cards import has_xpu
from ddp_launcher.node.devices import check_env_set
from ddp_launcher.program import configs
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.settings.keys import key_of


def check_size(jobs: int, max_jobs: int) -> None:
    if jobs > max_jobs:
        raise LauncherError(
            f"This sweep has more jobs than hydra.launcher.max_jobs={max_jobs} allows. "
            "Look for a typo in its ranges, or raise that setting."
        )


def check_job(job: Job, nodes: list[NodeInfo]) -> None:
    problems = (check(job, nodes) for check in (_misfit, _too_few_named, _nccl_on_mig, _auto_on_xpu))
    if problem := next(filter(None, problems), None) or _bad_folder(job.spec.output_dir):
        raise LauncherError(f"{job.title} cannot run: {problem}")
    # Only for a job that is sure to run on this machine. Other jobs are checked by their nodes, before ranks start.
    if job.demand.devices and nodes[0].is_real and (len(nodes) == 1 or job.demand.nodes is None):
        check_env_set(job.spec.env_set, os.environ)


def check_mean_over(first: Job, keys: Sequence[str] | None) -> None:
    """For a grid. A search checks these keys against its space."""
    if not (unswept := sorted(set(keys or ()) - set(map(key_of, first.overrides)))):
        return
    config, absent = configs.unpack(first.spec.config), object()
    for key in unswept:
        is_value = OmegaConf.select(config, key, default=absent, throw_on_resolution_failure=False) is not absent
        if not (is_value or key in config.hydra.runtime.choices):
            raise LauncherError(
                f"hydra.launcher.mean_over names {key}, which is no key of the config and no config group. "
                "Name the key that differs between repeats, as in mean_over=seed seed=0,1,2."
            )


def _misfit(job: Job, nodes: list[NodeInfo]) -> str | None:
    demand = job.demand
    width = demand.nodes or len(nodes)
    if width > len(nodes):
        return f"hydra.launcher.nodes_per_job={width}, and the sweep has {len(nodes)}. Use at most that, or all."
    too_small = [node for node in nodes if not demand.can_run_on(node)]
    if len(nodes) - len(too_small) >= width:
        return None
    node = too_small[0]
    has = f"{node.name if len(nodes) > 1 or not node.is_real else 'this machine'} has {len(node.devices)}"
    has += f" ({','.join(node.devices)})" if node.devices else ""
    ranks = demand.ranks_on(node)
    if ranks == 0:
        return (
            f"hydra.launcher.nproc_per_node={demand.nproc} needs at least {max(1, demand.devices_per_rank)} "
            f"device(s), and {has}. To run on the CPU, give a number of ranks and hydra.launcher.devices_per_rank=0."
        )
    return (
        f"nproc_per_node={ranks} x devices_per_rank={demand.devices_per_rank} = {demand.devices_on(node)} devices, "
        f"and {has}. Lower hydra.launcher.nproc_per_node, or run on the CPU with hydra.launcher.devices_per_rank=0."
    )


def _too_few_named(job: Job, nodes: list[NodeInfo]) -> str | None:
    """A script may put several ranks on one device, but with init_process_group=true each rank needs its own."""
    demand = job.demand
    if not (job.spec.init_process_group and demand.devices):
        return None
    ranks = max(map(demand.ranks_on, nodes))
    if (ranks - 1) * demand.devices_per_rank < len(demand.devices):
        return None
    return (
        f"hydra.job.env_set names {len(demand.devices)} device(s) ({','.join(demand.devices)}), and "
        f"init_process_group=true needs {ranks * demand.devices_per_rank} for {ranks} ranks. "
        "Name more, or form the group in the task."
    )


def _nccl_on_mig(job: Job, nodes: list[NodeInfo]) -> str | None:
    """Only if every possible lease has a MIG device. Other leases, and a script's own group, are left to the rank."""
    demand, backend = job.demand, job.spec.backend
    if not (job.spec.init_process_group and (backend == "auto" or "nccl" in backend)):
        return None
    for node in filter(demand.can_run_on, nodes):
        pool = demand.devices or node.devices
        if sum(not name.startswith("MIG-") for name in pool) < demand.devices_on(node):
            from ddp_launcher.compat.torch.group import mig_problem  # here, since it imports torch

            if problem := mig_problem(pool, demand.ranks_on(node)):
                return problem
    return None


def _auto_on_xpu(job: Job, nodes: list[NodeInfo]) -> str | None:
    """torchrun's `auto` counts Intel GPUs. We do not see them, and would start a rank for each CPU core."""
    wants_count = job.demand.nproc == "auto" and job.demand.devices_per_rank
    if wants_count and nodes[0].is_real and not nodes[0].devices and has_xpu():
        return "hydra.launcher.nproc_per_node=auto cannot count Intel GPUs (XPU). Give a number of ranks, or cpu."
    return None


def _bad_folder(folder: str) -> str | None:
    existing = folder
    while not os.path.lexists(existing):
        existing = os.path.dirname(existing)
    if not (os.path.isdir(existing) and os.access(existing, os.W_OK | os.X_OK)):
        return f"{existing} is not a writable folder. Change hydra.sweep.dir or hydra.sweep.subdir."
    if any(len(os.fsencode(name)) > 255 for name in folder.split(os.sep)):
        return f"a name in {folder} is longer than 255 bytes. Shorten hydra.sweep.subdir."
    return None
