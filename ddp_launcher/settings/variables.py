"""Names of the environment variables that the launcher reads or sets."""

import re
from collections.abc import Mapping

JOB_NUM = "DDP_JOB_NUM"
KEY = "DDP_LAUNCHER_KEY"
RESTART = "DDP_LAUNCHER_RESTART"  # a `Restart` as JSON, from one of our commands to the launcher that it starts
HASH_SEED = "PYTHONHASHSEED"

_SIZE = "hydra.launcher.nproc_per_node"
_NODES = "hydra.launcher.nodes_per_job"

# The variables that tell a rank who it is. env_set may not name them, so each has the setting to use instead.
IDENTITY = {
    "RANK": _SIZE,
    "LOCAL_RANK": _SIZE,
    "WORLD_SIZE": _SIZE,
    "LOCAL_WORLD_SIZE": _SIZE,
    "GROUP_RANK": _NODES,
    "GROUP_WORLD_SIZE": _NODES,
    "ROLE_NAME": _SIZE,
    "ROLE_RANK": _SIZE,
    "ROLE_WORLD_SIZE": _SIZE,
    "TORCHELASTIC_RUN_ID": "hydra.launcher.rdzv_id",
    "TORCHELASTIC_RESTART_COUNT": "hydra.launcher.max_restarts",
    "TORCHELASTIC_MAX_RESTARTS": "hydra.launcher.max_restarts",
}

# Other launchers' names for the same facts. If a rank inherits such a variable, it gets the rank's own value.
ALIASES = {
    "OMPI_COMM_WORLD_RANK": "RANK",
    "OMPI_COMM_WORLD_SIZE": "WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
    "OMPI_COMM_WORLD_NODE_RANK": "LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "PMIX_RANK": "RANK",
    "PMI_RANK": "RANK",
    "PMI_SIZE": "WORLD_SIZE",
    "PMI_LOCAL_RANK": "LOCAL_RANK",
    "PMI_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "PALS_RANKID": "RANK",
    "PALS_LOCAL_RANKID": "LOCAL_RANK",
    "PALS_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "PALS_NODEID": "GROUP_RANK",
    "FLUX_TASK_RANK": "RANK",
    "FLUX_TASK_LOCAL_ID": "LOCAL_RANK",
    "FLUX_JOB_SIZE": "WORLD_SIZE",
    "FLUX_JOB_NNODES": "GROUP_WORLD_SIZE",
    "MPI_LOCALRANKID": "LOCAL_RANK",
    "MPI_LOCALNRANKS": "LOCAL_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "RANK",
    "MV2_COMM_WORLD_SIZE": "WORLD_SIZE",
    "MV2_COMM_WORLD_LOCAL_RANK": "LOCAL_RANK",
    "MV2_COMM_WORLD_LOCAL_SIZE": "LOCAL_WORLD_SIZE",
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
    "SLURM_NODEID": "GROUP_RANK",
    "SLURM_NNODES": "GROUP_WORLD_SIZE",
    "SLURM_STEP_NUM_NODES": "GROUP_WORLD_SIZE",
    "NODE_RANK": "GROUP_RANK",
    "PET_NODE_RANK": "GROUP_RANK",
}

# In ROCm's order of precedence. Both index into what ROCR_VISIBLE_DEVICES leaves visible.
DEVICE_LISTS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
ROCR_LIST = "ROCR_VISIBLE_DEVICES"
DEVICE_ORDER = "CUDA_DEVICE_ORDER"

# Variables that may differ between any two ranks. A fork server is started without them.
PER_RANK = frozenset({*IDENTITY, *DEVICE_LISTS, JOB_NUM, "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"})

# Read by the interpreter, the loader, libc or a maths library, often under names built at run time.
_READ_EARLY = re.compile(
    r"(PYTHON|LC_|LD_|MALLOC_|GLIBC_|OMP_|GOMP_|KMP_|MKL_|OPENBLAS_|GOTO_|BLIS_|DNNL_|ONEDNN_|NPY_|GLOG_|FLAGS_).*"
    r"|LANG|LANGUAGE|LOCPATH|TZ|HOME"
)


def is_read_early(name: str) -> bool:
    return _READ_EARLY.fullmatch(name) is not None


def is_of_machine(name: str) -> bool:
    """Whether this variable must not be copied to another machine: it describes this one, or is secret."""
    return is_read_early(name) or name in ("PATH", "USER", KEY, *ALIASES)


def device_names(text: str) -> tuple[str, ...]:
    """Split a device list. As in CUDA, an empty or negative entry ends it."""
    names = []
    for entry in text.split(","):
        name = entry.strip()
        if not name or name.startswith("-") or name == "NoDevFiles":  # Slurm's word for none
            break
        names.append(name)
    return tuple(dict.fromkeys(names))


def sees_only_own_gpus(environ: Mapping[str, str]) -> bool:
    """Whether Slurm has bound this task to its GPUs. Each such task may then call its own GPU "0"."""
    visible = next((device_names(environ[name]) for name in (*DEVICE_LISTS, ROCR_LIST) if name in environ), ())
    return 0 < len(visible) == _gpus_per_task(environ)


def _gpus_per_task(environ: Mapping[str, str]) -> int:
    """Slurm 23.11 replaced the variables that have GPU in their names by those with TRES."""
    tres_binding = re.search(r"gres/gpu:([^+]*)", environ.get("SLURM_TRES_BIND", ""))
    binding = tres_binding[1] if tres_binding else environ.get("SLURM_GPU_BIND", "")
    if bound := re.search(r"per_task:(\d+)|single:1\b|map_gpu:", binding):
        return int(bound[1] or 1)
    # A count may follow a type: `a100:1`, `cpu=4,gres/gpu:a100=1`, `gres/gpu:1`.
    tres = [each for each in environ.get("SLURM_TRES_PER_TASK", "").split(",") if re.match(r"gres[/:]gpu[:=]", each)]
    counts = [re.split("[:=]", each)[-1] for each in tres or environ.get("SLURM_GPUS_PER_TASK", "").split(",")]
    return sum(int(count) for count in counts if count.isdecimal())
