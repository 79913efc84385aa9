"""`_target_: ddp_launcher.integrations.transformers.LogMetrics`, among a Trainer's callbacks."""

from ddp_launcher.rank.collect.forwarding import Forwarder
from ddp_launcher.rank.collect.transformers import CollectMetrics, Hooks


class LogMetrics(Hooks):
    """Forwards the numbers that the Trainer logs, such as `loss` and `eval_loss`.

    `step` is `epoch`, `step` (the optimizer's), or `auto`, which counts in the unit that limits the training.
    """

    def __init__(self, step: str = "auto") -> None:
        super().__init__(Forwarder(step))
        CollectMetrics.is_replaced = True
