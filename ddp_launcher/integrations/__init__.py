"""The `LogMetrics` callbacks, and the entry points through which Lightning gets our callback by itself."""

import os
from typing import Any


def for_lightning() -> list[Any]:
    return _callbacks("lightning.pytorch")


def for_pytorch_lightning() -> list[Any]:
    return _callbacks("pytorch_lightning")


def _callbacks(package: str) -> list[Any]:
    """Every Trainer calls this once the plugin is installed, so outside a sweep it imports nothing."""
    if "DDP_JOB_NUM" not in os.environ:
        return []
    from ddp_launcher.rank.collect.lightning import callbacks_for

    return callbacks_for(package)
