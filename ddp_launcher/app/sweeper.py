"""Tying a sweep to its sweeper's life.

Hydra tells a launcher nothing of a sweep's end, and on 1.3 fires no callback when it fails. So the sweeper that
is setting us up is found on the stack, and some of its public methods are wrapped on that one instance.
"""

import contextlib
import functools
import inspect
import itertools
import math
import sys
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper

from ddp_launcher.app.checks import check_size
from ddp_launcher.app.results import for_the_terminal
from ddp_launcher.app.sweep import Batch, Sweep
from ddp_launcher.system.signals import handling_signals


class TiedSweep:
    def __init__(self, sweep: Sweep, resources: contextlib.ExitStack, given_jobs: dict[int, list[str]] | None) -> None:
        """`given_jobs` take the place of the sweeper's."""
        self.sweep = sweep
        self._sweeper = find_sweeper()
        if self._sweeper is None:  # a launcher that is driven by hand lasts as long as its object
            weakref.finalize(self, resources.close)
            return
        sweeper: Any = self._sweeper
        run_sweeper = sweeper.sweep

        @functools.wraps(run_sweeper)
        def sweep_and_close(*args: Any, **kwargs: Any) -> Any:
            try:
                with handling_signals(sweep.on_signal, sweep.grace_s), resources:
                    results = sweep.launch(given_jobs) if given_jobs else run_sweeper(*args, **kwargs)
                    sweep.on_sweeper_done()
                    return results
            except Exception as error:
                if (failed := sweep.fatal_failure) and failed.error is error:
                    print(f"Error executing job with overrides: {failed.overrides}", file=sys.stderr)  # as Hydra does
                if (shorter := for_the_terminal(error)) is error:
                    raise
            raise shorter

        sweeper.sweep = sweep_and_close
        # The basic sweeper raises at the first failure of a batch, and does nothing else with results.
        sweep.hides_failures = bool(given_jobs) or is_basic(sweeper)
        if is_basic(sweeper):
            adapt_basic_sweeper(sweeper, sweep.max_jobs)

    def launch(self, batch: Batch, first_num: int) -> Sequence[JobReturn]:
        sweep = self.sweep
        with contextlib.nullcontext() if self._sweeper else handling_signals(sweep.on_signal, sweep.grace_s):
            return sweep.launch(dict(enumerate(batch, first_num)))


def find_sweeper() -> Sweeper | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "setup")
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner for owner in owners if isinstance(owner, Sweeper)), None)


def is_basic(sweeper: Sweeper) -> bool:
    return type(sweeper).__name__ == "BasicSweeper"


def adapt_basic_sweeper(sweeper: Any, max_jobs: int) -> None:
    # It would compose every job only to throw it away. `launch` composes and checks them.
    sweeper.validate_batch_is_legal = lambda batch: None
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
