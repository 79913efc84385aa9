"""`_target_: ddp_launcher.integrations.lightning.LogMetrics`, among a Trainer's callbacks."""

import importlib
import importlib.util
import math
import sys
from typing import Any

from ddp_launcher.integrations.forwarding import Forwarder

# Lightning is published as two packages, and each refuses a callback that derives from the other's class.
_IS_OLD_NAME = "lightning.pytorch" not in sys.modules and (
    "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
)
_Callback: Any = importlib.import_module("pytorch_lightning" if _IS_OLD_NAME else "lightning.pytorch").Callback


class LogMetrics(_Callback):  # type: ignore[misc]
    """Forwards what the module logs, after each validation and each epoch.

    `step` is `epoch`, `step` (the optimizer's), or `auto`, which counts in the unit that limits the training.
    """

    def __init__(self, step: str = "auto") -> None:
        self._forwarder = Forwarder(step)
        self._seen: dict[str, object] = {}
        self._ended_epoch_step: int | None = None

    def on_sanity_check_end(self, trainer: Any, _module: Any) -> None:
        self._take_new(trainer)

    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        if trainer.sanity_checking or not (values := self._take_new(trainer)):
            return
        if trainer.state.fn == "fit":
            is_early = trainer.current_epoch == 0 and not trainer.is_last_batch
            self._forwarder.log_training(values, self._step(trainer), is_within_first_epoch=is_early)
        else:
            self._forwarder.log_outside(values, "validate", like_training=set(values))

    def on_test_end(self, trainer: Any, _module: Any) -> None:
        values = self._take_new(trainer)
        self._forwarder.log_outside(values, "test", like_training={name for name in values if "test" not in name})

    def on_train_batch_start(self, *_: Any) -> None:
        self._forwarder.on_batch_start()

    def on_train_epoch_end(self, trainer: Any, _module: Any) -> None:
        self._ended_epoch_step = self._step(trainer)  # the module's own hook comes after this one, and may log more

    def on_train_epoch_start(self, trainer: Any, _module: Any) -> None:
        self._log_ended_epoch(trainer)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        self._log_ended_epoch(trainer)
        self._forwarder.on_training_end()

    def _log_ended_epoch(self, trainer: Any) -> None:
        step, self._ended_epoch_step = self._ended_epoch_step, None
        if step is not None and (values := self._take_new(trainer)):
            self._forwarder.log_training(values, step, is_within_first_epoch=False)

    def _take_new(self, trainer: Any) -> dict[str, Any]:
        """Lightning keeps each metric's latest tensor, however old that is."""
        new = {name: value for name, value in trainer.callback_metrics.items() if self._seen.get(name) is not value}
        self._seen.update(new)
        return new

    def _step(self, trainer: Any) -> int:
        interval, batches = trainer.val_check_interval, trainer.num_training_batches
        is_once_an_epoch = isinstance(interval, float) and interval == 1
        has_only_step_limit = trainer.max_steps != -1 and trainer.max_epochs in (None, -1)
        epochs_done = None  # unknown if the data has no length
        if math.isfinite(batches):
            part = (trainer.fit_loop.epoch_loop.batch_idx + 1) / batches
            if isinstance(interval, float) and interval > 0 and part < 1:
                # Lightning rounds the interval down to whole batches, which differ with the batch size.
                part = min(1, round(part / interval) * interval)
            epochs_done = trainer.current_epoch + part
        return self._forwarder.choose_step(
            trainer.global_step,
            trainer.current_epoch,
            epochs_done,
            auto_unit="step" if has_only_step_limit else "epoch" if is_once_an_epoch else "percent",
        )
