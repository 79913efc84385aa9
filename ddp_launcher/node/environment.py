"""A rank's environment, built as a value. docs/settings.md gives the order of its layers."""

import secrets
from collections.abc import Mapping, Sequence

from ddp_launcher.protocol.node import JobSpec, NodeShare, Start
from ddp_launcher.settings import variables
from ddp_launcher.system import network

# Prefixes of an outer launcher's variables: its rank, and how to reach a torchrun agent or an MPI process manager
# that knows nothing of our ranks.
_LEFT_OVER = ("TORCHELASTIC_", "ROLE_", "PMIX_", "PMI_", "OMPI_MCA_ess", "OMPI_MCA_orte")
# Python would draw one for each process, and tell nobody. We draw it, so that a resume or a rerun can have it again.
OWN_HASH_SEED = str(secrets.randbits(32))


def inherit(launcher: Mapping[str, str]) -> dict[str, str]:
    dropped = {*variables.IDENTITY, variables.KEY, variables.RESTART, variables.JOB_NUM, "MASTER_ADDR", "MASTER_PORT"}
    return {
        name: value
        for name, value in launcher.items()
        if name in variables.ALIASES or not (name in dropped or name.startswith(_LEFT_OVER))
    }


def per_rank_names(inherited: Mapping[str, str]) -> frozenset[str]:
    return variables.PER_RANK | (variables.ALIASES.keys() & inherited.keys())


def _defaults(threads: int, given: Mapping[str, str]) -> dict[str, str]:
    # torchrun sets both too. With async error handling, a lost NCCL peer causes an error and not a hang.
    # torch suggests 0 for aborting a group, but then no timeout would end a hang.
    defaults = {"OMP_NUM_THREADS": str(threads), "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    defaults[variables.HASH_SEED] = OWN_HASH_SEED
    # torch 2.8 has gloo's flight recorder, which the hang watch reads, but leaves it off. This is later versions' size.
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in given:  # the older name for it, which ours would overrule
        defaults["TORCH_FR_BUFFER_SIZE"] = "2000"
    return defaults


def device_variables(devices: Sequence[str], inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables with which a process sees only these devices."""
    # Where either of these is set, torch on ROCm takes no notice of CUDA's list.
    is_rocm = inherited.keys() & {"HIP_VISIBLE_DEVICES", variables.ROCR_LIST}
    return dict.fromkeys(variables.DEVICE_LISTS if is_rocm else ["CUDA_VISIBLE_DEVICES"], ",".join(devices))


def shared_environment(inherited: Mapping[str, str], env_set: Mapping[str, str], threads: int) -> dict[str, str]:
    """The part of a job's environment that is equal on all its ranks, whichever devices it gets."""
    environment = {**_defaults(threads, {**inherited, **env_set}), **inherited, **env_set}
    per_rank = per_rank_names(inherited)
    return {name: value for name, value in environment.items() if name not in per_rank}


def rank_environment(
    inherited: Mapping[str, str],
    job: JobSpec,
    share: NodeShare,
    start: Start,
    rank: int,
    gloo_interface: str | None,
) -> dict[str, str]:
    defaults = _defaults(share.threads, {**inherited, **job.env_set})
    if gloo_interface:
        defaults["GLOO_SOCKET_IFNAME"] = gloo_interface
    lease = {"MASTER_ADDR": start.master_addr, "MASTER_PORT": start.master_port, variables.JOB_NUM: job.num}
    if share.devices is not None:
        lease |= device_variables(share.devices, inherited)
    identity = {
        "RANK": rank,
        "LOCAL_RANK": share.ranks.index(rank),
        "WORLD_SIZE": share.world_size,
        "LOCAL_WORLD_SIZE": len(share.ranks),
        "GROUP_RANK": share.group_rank,
        "GROUP_WORLD_SIZE": share.group_world_size,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": share.world_size,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": start.restart_count,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
    }
    aliases = {alias: identity[name] for alias, name in variables.ALIASES.items() if alias in inherited}
    layers = {**defaults, **inherited, **lease, **aliases, **job.env_set, **identity}
    return {name: str(value) for name, value in layers.items()}


def world_of_one(launcher: Mapping[str, str], port: int) -> dict[str, str]:
    """For the launcher's own pass through a script that expects to be a rank."""
    identity = {name: "1" if name.endswith("SIZE") else "0" for name in variables.IDENTITY}
    identity.update(ROLE_NAME="default", TORCHELASTIC_RUN_ID="none")
    aliases = {alias: identity[name] for alias, name in variables.ALIASES.items() if alias in launcher}
    alone = {
        "MASTER_ADDR": network.LOOPBACK,
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": network.LOOPBACK_INTERFACE,
    }
    return {**_defaults(1, launcher), **inherit(launcher), **alone, **aliases, **identity}


def module_path(launcher_path: list[str], inherited: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
    """The launcher's sys.path, with a job's own PYTHONPATH where Python would put it."""
    own = environment.get("PYTHONPATH", "")
    extra = [entry for entry in own.split(":") if entry] if own != inherited.get("PYTHONPATH") else []
    return [*launcher_path[:1], *extra, *launcher_path[1:]]
