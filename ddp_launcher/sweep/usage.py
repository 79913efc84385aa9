"""A job's memory and GPU use, from what each of its nodes has measured."""

from collections.abc import Collection

from ddp_launcher.protocol.node import Usage
from ddp_launcher.store.record import JobRecord


def set_usage(record: JobRecord, nodes: Collection[Usage]) -> None:
    """`nodes` has each node's latest figures. While a node has sent none, the job's figures are unknown."""
    nodes = nodes if len(nodes) == len(record.hosts) else []
    record.peak_memory_mb = sum(node.memory_mb for node in nodes) or None
    gpus = [node.gpu for node in nodes if node.gpu]
    gpus = gpus if len(gpus) == len(nodes) else []
    fullest = max(gpus, key=lambda gpu: gpu.memory_mb, default=None)
    record.peak_gpu_memory_mb = fullest.memory_mb if fullest else None
    record.gpu_total_memory_mb = fullest.total_memory_mb if fullest else None
    uses = [gpu.use_percent for gpu in gpus for _ in range(gpu.cards)]
    record.gpu_use_percent = round(sum(filter(None, uses)) / len(uses)) if uses and None not in uses else None
