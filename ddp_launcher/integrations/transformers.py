"""`_target_: ddp_launcher.integrations.transformers.LogMetrics`, among a Trainer's callbacks."""

from typing import Any

from transformers import TrainerCallback

from ddp_launcher.integrations.forwarding import Forwarder


class LogMetrics(TrainerCallback):  # type: ignore[misc]
    """Forwards the numbers that the Trainer logs, such as `loss` and `eval_loss`.

    `step` is `epoch`, `step` (the optimizer's), or `auto`, which counts in the unit that limits the training.
    """

    def __init__(self, step: str = "auto") -> None:
        self._forwarder = Forwarder(step)
        self._is_training = False

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = True  # not in `on_train_begin`, since the evaluation of `eval_on_start` follows that

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._forwarder.on_batch_start()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False
        self._forwarder.on_training_end()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        values = {name: value for name, value in (logs or {}).items() if isinstance(value, int | float)}
        of_evaluation = {name for name in values if name.startswith("eval_")}
        if of_evaluation or not self._is_training:
            values.pop("epoch", None)  # the training logs have it too, and their steps may be in another unit
        if not self._is_training:
            self._forwarder.log_outside(values, "evaluate", like_training=of_evaluation)
            return
        strategy = args.eval_strategy if of_evaluation else args.logging_strategy
        auto_unit = "step" if args.max_steps > 0 else "epoch" if strategy == "epoch" else "percent"
        step = self._forwarder.choose_step(state.global_step, int(state.epoch), state.epoch, auto_unit)
        self._forwarder.log_training(values, step, is_within_first_epoch=state.epoch < 1)
