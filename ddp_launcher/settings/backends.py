"""The settings that `hydra/launcher=ddp_slurm` and `ddp_ray` add. Each holds for the whole sweep."""

from dataclasses import dataclass
from typing import Any

from ddp_launcher.settings import parsers as p
from ddp_launcher.settings.schema import setting


@dataclass(frozen=True)
class SlurmSettings:
    jobs_per_allocation: int | None = setting(p.COUNT_OR_ALL, "all")
    # The rest are named as in Hydra's submitit launcher.
    timeout_min: int = setting(p.whole(1), 60)
    signal_delay_s: int = setting(p.whole(1, 65535), 120)
    max_num_timeout: int = setting(p.whole(0), 3)
    array_parallelism: int = setting(p.whole(1), 256)
    nodes: int = setting(p.whole(1), 1)
    tasks_per_node: int = setting(p.whole(1), 1)
    cpus_per_task: int | None = setting(p.whole(1))
    cpus_per_gpu: int | None = setting(p.whole(1))
    gpus_per_node: str | None = setting(p.GPUS)
    gpus_per_task: str | None = setting(p.GPUS)
    gres: str | None = setting(p.or_empty(p.TEXT))
    mem_gb: float | None = setting(p.amount("gigabytes"))
    mem_per_cpu: str | None = setting(p.TEXT)
    mem_per_gpu: str | None = setting(p.TEXT)
    name: str | None = setting(p.TEXT, in_config="${hydra.job.name}")
    partition: str | None = setting(p.or_empty(p.NAMES))
    account: str | None = setting(p.or_empty(p.TEXT))
    qos: str | None = setting(p.or_empty(p.TEXT))
    constraint: str | None = setting(p.or_empty(p.TEXT))
    exclude: str | None = setting(p.or_empty(p.NAMES))
    comment: str | None = setting(p.or_empty(p.TEXT))
    setup: tuple[str, ...] = setting(p.LINES, [], in_config=None)
    srun_args: tuple[str, ...] = setting(p.LINES, [], in_config=None)
    additional_parameters: dict[str, Any] | None = setting(p.OPTIONS)
    # Accepted and ignored, so that a submitit config works. An allocation has one log, in the sweep's folder.
    submitit_folder: Any = setting(p.ANYTHING)
    stderr_to_stdout: Any = setting(p.ANYTHING)


@dataclass(frozen=True)
class RaySettings:
    ray_address: str | None = setting(p.TEXT)
    runtime_env: dict[str, Any] | None = setting(p.MAPPING)
    cpus_per_rank: float = setting(p.amount("CPUs"), 1)
    resources: dict[str, float] | None = setting(p.AMOUNTS)
