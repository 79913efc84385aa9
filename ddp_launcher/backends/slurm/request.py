"""The options of sbatch and srun. The user's overrides never pass through a shell: they travel in a file."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ddp_launcher.backends.slurm import commands
from ddp_launcher.backends.slurm.batch_script import batch_script, shell_commands
from ddp_launcher.backends.slurm.submission import Submission, files_of
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.protocol.node import NodeInfo
from ddp_launcher.settings.backends import SlurmSettings

_SAME_NAME = (
    *("nodes", "cpus_per_task", "cpus_per_gpu", "gpus_per_node", "gpus_per_task", "gres", "mem_per_cpu"),
    *("mem_per_gpu", "partition", "account", "qos", "constraint", "exclude", "comment"),
)
_LOG = "the sweep's folder, which gets each allocation's log"
# sbatch's options that the sweep depends on, each with what to use in its place.
_OURS = {
    "array": "hydra.launcher.jobs_per_allocation",
    "signal": "hydra.launcher.signal_delay_s",
    "wait": "hydra.launcher.detach",
    "wrap": "hydra.launcher.setup",
    "no-requeue": "hydra.launcher.max_num_timeout=0",
    **dict.fromkeys(("output", "error", "open-mode"), _LOG),
    **dict.fromkeys(("cluster", "clusters"), "the variable SLURM_CLUSTERS, which `status` and `cancel` see too"),
}
# If the user submits from inside an allocation, srun would mistake its variables for those of the new allocation.
_OF_OUTER_JOB = re.compile(r"(SLURM|SLURMD|SRUN|PMI|PMIX)_(?!CONF|CLUSTERS|JWT).*")


def check_request(settings: SlurmSettings) -> None:
    shell_commands(settings.setup)
    extra = _extra_options(settings)
    if name := next((name for name in extra if name in _OURS), None):
        raise LauncherError(f"hydra.launcher.additional_parameters may not set {name}. Use {_OURS[name]}.")
    if "time" not in extra and settings.signal_delay_s >= settings.timeout_min * 60:
        raise LauncherError(
            f"hydra.launcher.signal_delay_s={settings.signal_delay_s} would stop the sweep at its start, since "
            f"timeout_min={settings.timeout_min}. Lower the first, or raise the second."
        )


def requested_nodes(settings: SlurmSettings, demand: Demand) -> list[NodeInfo]:
    """The nodes as far as the settings describe them, so that jobs can be checked on the login node."""
    tasks = settings.tasks_per_node
    gres = sum(map(_count, re.findall(r"(?:^|,)(gpu\b[^,]*)", settings.gres or "")))
    gpus = _count(settings.gpus_per_node) or _count(settings.gpus_per_task) * tasks or gres
    if not gpus and demand.nproc == "gpu" and settings.additional_parameters:  # those may ask for GPUs
        gpus = demand.devices_per_rank
    cores = (settings.cpus_per_task or 0) * tasks or (settings.cpus_per_gpu or 0) * gpus or tasks
    nodes = settings.nodes if "nodes" not in _extra_options(settings) else demand.nodes or 1
    return [NodeInfo("each requested node", tuple(map(str, range(gpus))), cores, tasks, "", is_real=False)] * nodes


def dry_run(settings: SlurmSettings, sweep_dir: Path, allocations: int, environ: Mapping[str, str]) -> None:
    _sbatch(settings, sweep_dir, allocations, environ, "--test-only", "--wrap=true")


def submit(
    settings: SlurmSettings, sweep_dir: Path, allocations: int, environ: Mapping[str, str], cwd: str
) -> Submission:
    os.chdir(cwd)  # the allocation starts where sbatch is called
    script = files_of(sweep_dir) / "batch.sh"
    step = [sys.executable, "-m", "ddp_launcher.cli.allocation", "batch", str(sweep_dir)]
    script.write_bytes(os.fsencode(batch_script(settings.setup, step)))
    answer = _sbatch(settings, sweep_dir, allocations, environ, "--parsable", str(script))
    submission = Submission(sweep_dir, answer.split()[-1].partition(";")[0], allocations)
    submission.save()
    return submission


def _sbatch(settings: SlurmSettings, sweep_dir: Path, allocations: int, environ: Mapping[str, str], *rest: str) -> str:
    options = {
        **{name.replace("_", "-"): getattr(settings, name) for name in _SAME_NAME},
        **_unbound_gpus(settings),
        "job-name": settings.name,
        "time": settings.timeout_min,
        "ntasks-per-node": settings.tasks_per_node,
        "mem": None if settings.mem_gb is None else f"{round(settings.mem_gb * 1024)}M",
        "array": f"0-{allocations - 1}%{settings.array_parallelism}" if allocations > 1 else None,
        "output": f"{str(sweep_dir).replace('%', '%%')}/slurm-{'%A_%a' if allocations > 1 else '%j'}.log",
        "open-mode": "append",
        # `B:` signals the batch step alone, which tells the leader, so that no job starts while others stop.
        "signal": f"B:USR2@{settings.signal_delay_s}",
        "requeue": True,
        "export": "ALL",
        **_extra_options(settings),
    }
    for name in ("gpus-per-node", "gpus-per-task"):
        options[name] = None if options[name] == "0" else options[name]
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]
    clean = {name: text for name, text in environ.items() if not _OF_OUTER_JOB.fullmatch(name)}
    try:
        return commands.call("sbatch", *words, *rest, environ=clean)
    except commands.SlurmError as error:
        raise LauncherError(f"Nothing was submitted. {error}\nThe request was: sbatch {shlex.join(words)}") from None


def _unbound_gpus(settings: SlurmSettings) -> dict[str, str | None]:
    """Under --gpus-per-task, each task sees only its own GPUs, and NCCL cannot reach the node's others.

    So ask for the same GPUs per node. --gpu-bind=none would do too, but Slurm 22.05 then sets no CUDA_VISIBLE_DEVICES.
    """
    options = {*_extra_options(settings), *(word.lstrip("-").partition("=")[0] for word in settings.srun_args)}
    has_own_layout = any(name.startswith(("gpu-bind", "gpus", "tres-", "ntasks")) for name in options)
    if not settings.gpus_per_task or settings.tasks_per_node == 1 or has_own_layout:
        return {}
    kind, colon, count = settings.gpus_per_task.rpartition(":")
    per_node = f"{kind}{colon}{int(count) * settings.tasks_per_node}"
    return {"gpus-per-task": None, "gpus-per-node": settings.gpus_per_node or per_node}


def srun_command(settings: SlurmSettings) -> list[str]:
    # From Slurm 22.05 to 23.02, srun does not inherit the CPUs of a task.
    cpus = [f"--cpus-per-task={settings.cpus_per_task}"] if settings.cpus_per_task else []
    return ["srun", "--export=ALL", *cpus, *settings.srun_args]


def _extra_options(settings: SlurmSettings) -> dict[str, Any]:
    return {name.lstrip("-").replace("_", "-"): value for name, value in (settings.additional_parameters or {}).items()}


def _count(text: str | None) -> int:
    """The number of GPUs in `2`, `a100:2`, `gpu:a100:2` or `gpu`."""
    last = (text or "0").rpartition(":")[2]
    return int(last) if last.isdecimal() else 1
