"""The configs of `hydra/launcher=ddp`, `ddp_slurm` and `ddp_ray`."""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore


@dataclass
class DDPLauncherConf:
    """Settings as the user writes them; docs/settings.md explains each.

    Fields are `Any` because `ddp_launcher.settings.schema` checks them, and says what would work.
    Those that `PET_*` or a scheduler can fill start as None, so that any explicit value wins.
    """

    _target_: str = "hydra_plugins.hydra_ddp_launcher.launcher.DDPLauncher"

    # Ranks
    nproc_per_node: Any = None
    n_jobs: Any = "auto"
    max_jobs: Any = 100_000
    master_port: Any = None
    init_process_group: Any = False
    backend: Any = "auto"
    run_in_ranks: Any = "task"
    start_method: Any = "warm"
    preload: Any = "auto"

    # Devices
    devices: Any = "auto"
    devices_per_rank: Any = 1
    jobs_per_device: Any = 1
    lock_devices: Any = True
    stagger_s: Any = 0

    # Failures and state
    on_failure: Any = "continue"
    failure_value: Any = None
    max_restarts: Any = None
    timeout_s: Any = None
    grace_s: Any = 30
    resume: Any = False
    progress: Any = "auto"
    console_ranks: Any = "all"

    # Clusters
    nnodes: Any = None
    nodes_per_job: Any = "all"
    node_rank: Any = None
    master_addr: Any = None
    local_addr: Any = None
    standalone: Any = None
    rdzv_backend: Any = None
    rdzv_endpoint: Any = None
    rdzv_id: Any = None
    rdzv_conf: Any = None


@dataclass
class DDPSlurmLauncherConf(DDPLauncherConf):
    """docs/slurm.md explains each."""

    _target_: str = "hydra_plugins.hydra_ddp_launcher.launcher.DDPSlurmLauncher"

    jobs_per_allocation: Any = "all"
    detach: Any = False
    timeout_min: Any = 60
    signal_delay_s: Any = 120
    max_num_timeout: Any = 3
    array_parallelism: Any = 256
    nodes: Any = 1
    tasks_per_node: Any = 1
    cpus_per_task: Any = None
    cpus_per_gpu: Any = None
    gpus_per_node: Any = None
    gpus_per_task: Any = None
    gres: Any = None
    mem_gb: Any = None
    mem_per_cpu: Any = None
    mem_per_gpu: Any = None
    name: Any = "${hydra.job.name}"
    partition: Any = None
    account: Any = None
    qos: Any = None
    constraint: Any = None
    exclude: Any = None
    comment: Any = None
    setup: Any = None
    srun_args: Any = None
    additional_parameters: Any = None
    submitit_folder: Any = None
    stderr_to_stdout: Any = None


@dataclass
class DDPRayLauncherConf(DDPLauncherConf):
    """docs/ray.md explains each."""

    _target_: str = "hydra_plugins.hydra_ddp_launcher.launcher.DDPRayLauncher"

    devices_per_rank: Any = None
    nodes_per_job: Any = 1
    ray_address: Any = None
    runtime_env: Any = None
    cpus_per_rank: Any = 1
    resources: Any = None


for _name, _node in {"ddp": DDPLauncherConf, "ddp_slurm": DDPSlurmLauncherConf, "ddp_ray": DDPRayLauncherConf}.items():
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="hydra-ddp-launcher")
