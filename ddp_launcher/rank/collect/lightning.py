"""A callback for Lightning. It is published as two packages, so the base class is chosen later."""

import functools
import importlib
import math
from typing import Any

from ddp_launcher.rank.collect.forwarding import Forwarder, Forwarding, hook
from ddp_launcher.rank.metrics import log as metrics


class Hooks(Forwarding):
    def __init__(self, forwarder: Forwarder) -> None:
        super().__init__(forwarder)
        self._seen: dict[str, object] = {}
        self._ended_epoch_step: int | None = None

    @hook
    def on_sanity_check_start(self, *_: Any) -> None:
        self._forwarder.note_sanity_check(is_running=True)

    @hook
    def on_sanity_check_end(self, trainer: Any, _module: Any) -> None:
        self._forwarder.note_sanity_check(is_running=False)
        self._take_new(trainer)

    @hook
    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        if trainer.sanity_checking or not (values := self._take_new(trainer)):
            return
        if trainer.state.fn == "fit":
            is_early = trainer.current_epoch == 0 and not trainer.is_last_batch
            self._forwarder.log_training(
                values, self._step(trainer), _best_by(trainer, values), is_within_first_epoch=is_early
            )
        else:
            self._forwarder.log_outside(values, "validate", like_training=set(values))

    @hook
    def on_test_end(self, trainer: Any, _module: Any) -> None:
        values = self._take_new(trainer)
        self._forwarder.log_outside(values, "test", like_training={name for name in values if "test" not in name})

    @hook
    def on_train_batch_start(self, *_: Any) -> None:
        self._forwarder.on_batch_start()

    @hook
    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._forwarder.note_progress()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    @hook
    def on_exception(self, *_: Any) -> None:
        self._forwarder.note_sanity_check(is_running=False)
        self._forwarder.on_training_end()

    @hook
    def on_train_epoch_end(self, trainer: Any, _module: Any) -> None:
        self._ended_epoch_step = self._step(trainer)  # the module's own hook comes after this one, and may log more

    @hook
    def on_train_epoch_start(self, trainer: Any, _module: Any) -> None:
        self._log_ended_epoch(trainer)

    @hook
    def on_train_end(self, trainer: Any, _module: Any) -> None:
        self._log_ended_epoch(trainer)
        self._forwarder.on_training_end()

    def _log_ended_epoch(self, trainer: Any) -> None:
        step, self._ended_epoch_step = self._ended_epoch_step, None
        if step is not None and (values := self._take_new(trainer)):
            self._forwarder.log_training(values, step, _best_by(trainer, values), is_within_first_epoch=False)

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


class _Collecting(Hooks):
    package: str

    def __init__(self) -> None:
        super().__init__(Forwarder("auto", source="lightning"))

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        """Lightning appends to the script's list of callbacks, so the next Trainer may find an earlier one of ours."""
        ours = [each for each in trainer.callbacks if isinstance(each, Hooks)]
        self.is_replaced = self is not ours[-1] or not all(isinstance(each, _Collecting) for each in ours)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_callback, (self.package,), vars(self)  # `ddp_spawn` pickles the Trainer


def callbacks_for(package: str) -> list[Any]:
    collector = metrics.collector()
    return [_new_callback(package)] if collector and collector.is_on else []


def _new_callback(package: str) -> Any:
    return _callback_class(package)()


@functools.cache
def _callback_class(package: str) -> type:
    return type("CollectMetrics", (_Collecting, importlib.import_module(package).Callback), {"package": package})


def _best_by(trainer: Any, values: dict[str, Any]) -> dict[str, str]:
    """`ckpt_path="best"` loads the file of the first checkpoint callback."""
    monitors = [
        getattr(each, "monitor", None) for each in trainer.checkpoint_callbacks if getattr(each, "save_top_k", 0)
    ]
    # A counter such as `step`, which keeps the latest files, is not among the logged values.
    logged = [name for name in monitors if name in values]
    return {name: name if name in logged else logged[0] for name in values} if logged else {}
