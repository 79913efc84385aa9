"""`_target_: ddp_launcher.integrations.lightning.LogMetrics`, among a Trainer's callbacks."""

import importlib
import importlib.util
import sys
from typing import Any

from ddp_launcher import log_metrics

# Lightning comes under two names, and refuses a callback of the other one's.
_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
_Callback: Any = importlib.import_module("pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch").Callback


class LogMetrics(_Callback):  # type: ignore[misc]
    """Forwards what the module logs, after each validation and each epoch.

    The step is the epoch, or the optimizer's step if validation comes within an epoch.
    """

    def __init__(self) -> None:
        self._forwarded: dict[str, object] = {}
        self._epoch_step: int | None = None
        self._last_step = 0

    def on_sanity_check_end(self, trainer: Any, _module: Any) -> None:
        self._forwarded = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_test_end(trainer, _module)
        elif not trainer.sanity_checking:
            self._forward(trainer, _step(trainer))

    def on_test_end(self, trainer: Any, _module: Any) -> None:
        """At the last step of training. A pruner is not asked twice about a step, so it cannot end a trained job."""
        self._forward(trainer, self._last_step)

    def on_train_epoch_end(self, trainer: Any, _module: Any) -> None:
        self._epoch_step = _step(trainer)  # the module's own hook comes after this one, and may log more

    def on_train_epoch_start(self, trainer: Any, _module: Any) -> None:
        if self._epoch_step is not None:
            self._forward(trainer, self._epoch_step)
            self._epoch_step = None

    on_train_end = on_train_epoch_start

    def _forward(self, trainer: Any, step: int) -> None:
        """Lightning keeps each metric's latest tensor, however old that is."""
        new = {
            name: value for name, value in trainer.callback_metrics.items() if self._forwarded.get(name) is not value
        }
        self._forwarded.update(new)
        if new:
            self._last_step = step
            log_metrics(new, step)


def _step(trainer: Any) -> int:
    interval = trainer.val_check_interval
    is_once_an_epoch = isinstance(interval, float) and interval == 1
    return int(trainer.current_epoch if is_once_an_epoch else trainer.global_step)
