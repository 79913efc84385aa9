"""`_target_: ddp_launcher.integrations.transformers.LogMetrics`, among a Trainer's callbacks."""

from typing import Any

from transformers import TrainerCallback

from ddp_launcher import log_metrics


class LogMetrics(TrainerCallback):  # type: ignore[misc]
    """Forwards the numbers that the Trainer logs, such as `loss` and `eval_loss`, at the optimizer's step."""

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        log_metrics(
            {name: value for name, value in (logs or {}).items() if isinstance(value, int | float)}, state.global_step
        )
