"""The `hydra/launcher=ddp` config."""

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


ConfigStore.instance().store(group="hydra/launcher", name="ddp", node=DDPLauncherConf, provider="hydra-ddp-launcher")
