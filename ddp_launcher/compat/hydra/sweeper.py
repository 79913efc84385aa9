"""Reaching the sweeper from its launcher.

Hydra tells a launcher nothing of a sweep's end, and on 1.3 fires no callback when the sweep fails. So we find the
sweeper on the stack while it sets the launcher up, and wrap some of its public methods on that one instance.
"""

import functools
import inspect
import itertools
import math
import traceback
from collections.abc import Callable
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.plugins.sweeper import Sweeper


def find_sweeper() -> Sweeper | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "setup")
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner for owner in owners if isinstance(owner, Sweeper)), None)


def is_basic(sweeper: Sweeper) -> bool:
    return type(sweeper).__name__ == "BasicSweeper"


def wrap_sweep(sweeper: Any, wrapper: Callable[[list[str], Callable[[list[str]], Any]], Any]) -> None:
    """`wrapper` gets the arguments, and the sweeper's own `sweep`."""
    sweep = sweeper.sweep
    sweeper.sweep = functools.wraps(sweep)(lambda arguments: wrapper(arguments, sweep))


def adapt_if_basic(sweeper: Any, max_jobs: int, check_size: Callable[[int, int], None]) -> None:
    """Spare Hydra's basic sweeper from composing every job, and check a grid's size before it is built."""
    if not is_basic(sweeper):
        return
    sweeper.validate_batch_is_legal = lambda batch: None  # `launch` composes and checks the jobs
    if split_arguments := getattr(sweeper, "split_arguments", None):  # without it, `launch` refuses, only later

        def check_and_split(overrides: list[Override], *args: Any, **kwargs: Any) -> Any:
            check_size(_count_jobs(overrides, max_jobs + 1), max_jobs)
            return split_arguments(overrides, *args, **kwargs)

        sweeper.split_arguments = check_and_split


def _count_jobs(overrides: list[Override], most_for_each_key: int) -> int:
    """The size of the grid, without building it. Of two overrides for one key, the sweeper takes the later."""
    by_key = {override.get_key_element(): override for override in overrides}
    swept = (item for item in by_key.values() if item.is_sweep_override() and item.is_discrete_sweep())
    return math.prod(sum(1 for _ in itertools.islice(item.sweep_iterator(), most_for_each_key)) for item in swept)
