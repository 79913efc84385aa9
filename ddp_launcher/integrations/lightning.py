"""`_target_: ddp_launcher.integrations.lightning.LogMetrics`, among a Trainer's callbacks."""

import importlib
import importlib.util
import sys
from typing import Any

from ddp_launcher.rank.collect.forwarding import Forwarder
from ddp_launcher.rank.collect.lightning import Hooks

# Lightning is published as two packages, and each refuses a callback that derives from the other's class.
_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
_Callback: Any = importlib.import_module("pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch").Callback


class LogMetrics(Hooks, _Callback):  # type: ignore[misc]
    """Forwards what the module logs, after each validation and each epoch.

    `step` is `epoch`, `step` (the optimizer's), or `auto`, which counts in the unit that limits the training.
    """

    def __init__(self, step: str = "auto") -> None:
        super().__init__(Forwarder(step))
