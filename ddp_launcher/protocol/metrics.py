"""What a rank, or a worker that it has spawned, collects from the script's framework and trackers."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Row(NamedTuple):
    """One line of the metrics file."""

    source: str  # such as "lightning" or "wandb"
    step: int
    values: dict[str, float]
    is_counted: bool = False  # the script has given no step


@dataclass(frozen=True)
class Batch:
    """An empty one says only that the training goes on."""

    rows: list[Row] = field(default_factory=list)
    best_by: dict[str, str] = field(default_factory=dict)  # see `JobRecord.best_by`


@dataclass(frozen=True)
class CollectionPlan:
    """What a process needs to know of its job, in order to collect."""

    is_on: bool  # `hydra.launcher.collect_metrics`
    objectives: tuple[str, ...] = ()  # the metrics that a search ranks by
    watched_metric: str | None = None  # the pruner's
    is_first_attempt: bool = True

    def knows_step(self, is_counted: bool) -> bool:
        """For `Metrics.has_known_step`."""
        return self.is_first_attempt or not is_counted
