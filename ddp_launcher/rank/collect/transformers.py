"""A callback for transformers' Trainer."""

from typing import Any

from transformers import TrainerCallback

from ddp_launcher.rank.collect.forwarding import Forwarder, Forwarding, hook


class Hooks(Forwarding, TrainerCallback):  # type: ignore[misc]
    def __init__(self, forwarder: Forwarder) -> None:
        super().__init__(forwarder)
        self._is_training = False

    @hook
    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._is_training = True  # not in `on_train_begin`, since the evaluation of `eval_on_start` follows that

    @hook
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._forwarder.on_batch_start()

    @hook
    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._forwarder.note_progress()

    on_prediction_step = on_substep_end

    @hook
    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._is_training = False
        self._forwarder.on_training_end()

    @hook
    def on_predict(self, args: Any, state: Any, control: Any, metrics: dict[str, Any], **_: Any) -> None:
        """`predict` does not log its scores. It calls those of any data `test_`, so each call gets a prefix."""
        self._forwarder.log_outside(_numbers(metrics), "predict", like_training=set(metrics))

    @hook
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        values = _numbers(logs or {})
        of_evaluation = {name for name in values if name.startswith("eval_")}
        if of_evaluation or not self._is_training:
            values.pop("epoch", None)  # the training logs have it too, and their steps may be in another unit
        if not self._is_training:
            self._forwarder.log_outside(values, "evaluate", like_training=of_evaluation)
            return
        strategy = args.eval_strategy if of_evaluation else args.logging_strategy
        auto_unit = "step" if args.max_steps > 0 else "epoch" if strategy == "epoch" else "percent"
        step = self._forwarder.choose_step(state.global_step, int(state.epoch), state.epoch, auto_unit)
        best_by = {}
        if args.load_best_model_at_end or args.save_strategy == "best":
            monitor = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
            best_by = dict.fromkeys(of_evaluation, monitor)
        self._forwarder.log_training(values, step, best_by, is_within_first_epoch=state.epoch < 1)


class CollectMetrics(Hooks):
    """Every Trainer in a rank has one. A callback cannot see the others, so any `LogMetrics` replaces them all."""

    def __init__(self) -> None:
        super().__init__(Forwarder("auto", source="transformers"))


def _numbers(logs: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, int | float)}
