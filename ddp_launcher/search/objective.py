"""What a job that has ended is worth to the search."""

import math
from collections.abc import Mapping
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.sweep.sweep import Outcome


def objective_values(outcome: Outcome, metrics: list[str], count: int) -> list[float]:
    """Raises ValueError, with the reason, if the job has not given `count` numbers."""
    value: Any = outcome.value
    if metrics and outcome.status is JobStatus.DONE:
        known = {**outcome.record.metrics, **(value if isinstance(value, Mapping) else {})}
        if missing := [name for name in metrics if name not in known]:
            found = ", ".join(map(str, known)) or "none"
            raise ValueError(f"it has neither returned nor logged hydra.sweeper.metric={missing[0]} (it has: {found})")
        value = [known[name] for name in metrics]
    try:
        is_single = count == 1 and not isinstance(value, list | tuple)
        numbers = [float(item) for item in ([value] if is_single else value)]
    except Exception:  # the value is the user's, and may fail in any way
        numbers = []
    if len(numbers) != count or (isinstance(value, Mapping) and not metrics):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise ValueError(f"it gave {outcome.record.value_text}. Return {wanted}, or set hydra.sweeper.metric")
    if any(map(math.isnan, numbers)):
        raise ValueError("its objective is NaN")
    return numbers
