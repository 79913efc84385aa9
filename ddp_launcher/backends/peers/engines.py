"""Who started this process. Detection is a pure function of the environment and `is_from_shell`."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.settings.variables import sees_only_own_gpus

log = logging.getLogger(__name__)

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps

# Each engine's names for the rank, the size, the local rank and the local size.
_RANK_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "Open MPI": tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "Flux": ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
    "Cray PALS": ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "PMI": ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
}

# Signs of other engines: each variable, with the least value that proves that there are several tasks.
_TASK_SIGNS = {
    "PALS_RANKID": 1,
    "PALS_LOCAL_SIZE": 2,
    "MV2_COMM_WORLD_SIZE": 2,
    "JSM_NAMESPACE_SIZE": 2,
    "PMI_RANK": 1,
    "PMI_ID": 1,
    "PMIX_RANK": 1,
    "ALPS_APP_PE": 1,
}
# These are also set for a whole pod or machine, where a user may well start one command by hand.
_GROUP_SIZES = ("WORLD_SIZE", "PET_NNODES", "AWS_BATCH_JOB_NUM_NODES")


@dataclass(frozen=True)
class Task:
    """This process, as one of the tasks that an engine started."""

    engine: str
    rank_variable: str  # for error messages, and to tell a task from its engine
    rank: int
    size: int
    local_rank: int | None
    local_size: int | None
    run_id: str  # equal on this run's tasks, and on no others; empty if the engine gives none
    node: str | None = None  # set only where the host name would not tell nodes apart
    first_host: str | None = None  # the host of rank 0
    port: int | None = None
    has_store: bool = False  # the engine serves one at first_host:port
    pmi_fd: int | None = None
    prefers_master_addr: bool = False  # users of this engine often set it in a wrapper script, and then it wins


def detect_task(environ: Mapping[str, str], from_shell: bool = False) -> Task | None:
    """The innermost engine wins: under mpirun in an allocation, Slurm's variables describe mpirun's daemons."""
    # `srun --pty bash` is task 0 of N too. Steps that are started from that shell inherit its variable.
    is_shell = from_shell and "SLURM_PTY_PORT" in environ
    like_srun = () if is_shell else (_srun, _pals, _pmi)  # srun's MPI plugins set the variables of the other two
    for detect in (_torchrun, _open_mpi, _mpich, _flux, *like_srun):
        if task := detect(environ):
            if task.rank >= task.size:
                raise LauncherError(
                    f"{task.rank_variable}={task.rank} is no rank among {task.size} {task.engine} tasks."
                )
            return task
    return None


def check_alone(environ: Mapping[str, str], advice: str) -> None:
    """Refuse or warn if a process that found no engine seems to have peers, each of which would run all the work."""

    def reaches(name: str, least: int) -> bool:
        return environ.get(name, "").isdecimal() and int(environ[name]) >= least

    def explain(name: str, verb: str) -> str:
        size = " Under PALS, it is enough to export PMI_SIZE, the number of tasks." * ("PALS_RANKID" in environ)
        return (
            f"{name}={environ[name]} shows that this process {verb} one of several, and the environment does not say "
            f"how to join the others. {advice}{size}"
        )

    signs = [name for name in _TASK_SIGNS if name in environ]
    if proof := next((name for name in signs if reaches(name, _TASK_SIGNS[name])), None):
        raise LauncherError(explain(proof, "is"))
    # A rank of 0 does not prove that there are other tasks. Slurm also sets it in interactive shells.
    ranks = [name for name in signs if _TASK_SIGNS[name] == 1 and "SLURM_STEP_ID" not in environ]
    if hints := [name for name in _GROUP_SIZES if reaches(name, 2)] + ranks:
        log.warning(f"Working alone. {explain(hints[0], 'may be')}")


def is_from_shell() -> bool:
    """Whether the command was typed at a terminal, and is not itself the process that srun started."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return os.environ.get("SLURM_TASK_PID") != str(os.getpid())


def describe_allocation(environ: Mapping[str, str]) -> str | None:
    if "SLURM_JOB_ID" in environ:
        return f"Slurm job {environ['SLURM_JOB_ID']}"
    if "SGE_ROOT" in environ and "JOB_ID" in environ:
        return f"SGE job {environ['JOB_ID']}"
    if "PBS_JOBID" in environ:
        return f"PBS job {environ['PBS_JOBID']}"
    return None


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "").strip()
    if not (text.isascii() and text.isdigit()):
        raise LauncherError(f"{name}={text!r} is not valid. Its launcher should have set it to a whole number.")
    return int(text)


def _optional(environ: Mapping[str, str], name: str) -> int | None:
    return _number(environ, name) if name in environ else None


def _joined(environ: Mapping[str, str], *names: str) -> str:
    return "/".join(environ.get(name, "") for name in names)


def _first(environ: Mapping[str, str], *names: str) -> str:
    return next(filter(None, map(environ.get, names)), "")


def _read_task(environ: Mapping[str, str], engine: str, **details: Any) -> Task:
    """`details` are the other fields of the Task. Their `local_size` counts only if no variable gives one."""
    rank, size, local_rank, local_size = _RANK_VARIABLES[engine]
    details["local_size"] = _optional(environ, local_size) or details.get("local_size")
    return Task(engine, rank, _number(environ, rank), _number(environ, size), _optional(environ, local_rank), **details)


def _torchrun(environ: Mapping[str, str]) -> Task | None:
    if "TORCHELASTIC_RUN_ID" not in environ or "RANK" not in environ:
        return None
    return _read_task(
        environ,
        "torchrun",
        run_id=_joined(environ, "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
        node=environ.get("GROUP_RANK"),
        first_host=environ.get("MASTER_ADDR"),
        port=_optional(environ, "MASTER_PORT"),
        has_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _open_mpi(environ: Mapping[str, str]) -> Task | None:
    if "OMPI_COMM_WORLD_RANK" not in environ:
        return None
    # The job id has few bits; mpirun's own address makes it unique.
    run_id = _joined(environ, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    return _read_task(environ, "Open MPI", run_id=run_id)


def _mpich(environ: Mapping[str, str]) -> Task | None:
    # `srun --mpi=pmi2` sets PMI_RANK too, but not the local rank.
    if "PMI_RANK" not in environ or "MPI_LOCALRANKID" not in environ:
        return None
    return _read_task(environ, "MPICH", run_id=environ.get("PMI_PORT", "mpich"), pmi_fd=_optional(environ, "PMI_FD"))


def _flux(environ: Mapping[str, str]) -> Task | None:
    # Flux unsets these variables in a batch script and in `flux alloc`'s shell.
    if "FLUX_TASK_RANK" not in environ:
        return None
    return _read_task(
        environ,
        "Flux",
        local_size=_number(environ, "FLUX_JOB_SIZE") if environ.get("FLUX_JOB_NNODES") == "1" else None,
        run_id=environ.get("FLUX_JOB_ID", ""),  # not FLUX_URI, which is each node's own
        pmi_fd=_optional(environ, "PMI_FD"),
        prefers_master_addr=True,
    )


def _pals(environ: Mapping[str, str]) -> Task | None:
    # PALS has no variable of its own for the size, and gives none with `--pmi=pmix`.
    if "PALS_RANKID" not in environ or "PMI_SIZE" not in environ:
        return None
    run_id = _first(environ, "PALS_APID", "PMI_JOBID", "PBS_JOBID", "PBS_NODEFILE")
    local_size = _optional(environ, "PMI_LOCAL_SIZE")
    return _read_task(environ, "Cray PALS", run_id=run_id, local_size=local_size, prefers_master_addr=True)


def _pmi(environ: Mapping[str, str]) -> Task | None:
    if "PMI_RANK" not in environ or "PMI_SIZE" not in environ:
        return None
    run_id = _first(environ, "PMI_JOBID", "PMI_KVSNAME")
    return _read_task(environ, "PMI", run_id=run_id, pmi_fd=_optional(environ, "PMI_FD"), prefers_master_addr=True)


def _srun(environ: Mapping[str, str]) -> Task | None:
    # A batch script and salloc's shell look like task 0 of N, but run once.
    if "SLURM_STEP_NUM_TASKS" not in environ:
        return None
    if not environ.get("SLURM_STEP_ID", "").isdigit() or int(environ["SLURM_STEP_ID"]) >= _FIRST_SPECIAL_STEP:
        return None
    per_node = _tasks_per_node(environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _optional(environ, "SLURM_NODEID") or 0
    return Task(
        engine="srun",
        # A task that sees only its own GPUs may be unable to open the others', so it is a node by itself.
        node=environ.get("SLURM_PROCID") if sees_only_own_gpus(environ) else None,
        rank_variable="SLURM_STEP_ID",
        rank=_number(environ, "SLURM_PROCID"),
        size=_number(environ, "SLURM_STEP_NUM_TASKS"),
        local_rank=_number(environ, "SLURM_LOCALID"),
        local_size=per_node[node] if node < len(per_node) else None,
        run_id=_joined(environ, "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
        first_host=first_host(environ.get("SLURM_STEP_NODELIST", "")),
    )


def _tasks_per_node(text: str) -> list[int]:
    """`2(x2),1` is [2, 2, 1]."""
    return [int(count) for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(times or 1))]


def first_host(hostlist: str) -> str | None:
    """`rack[1-2]-gpu[07,09],other` begins with rack1-gpu07."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hostlist).partition(",")[0] or None
