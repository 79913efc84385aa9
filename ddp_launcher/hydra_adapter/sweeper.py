"""Tying a sweep to its sweeper's life.

Hydra tells a launcher nothing of a sweep's end, and on 1.3 fires no callback when it fails. So the sweeper that
is setting us up is found on the stack, and two of its public methods are wrapped on that one instance.
"""

import contextlib
import functools
import inspect
import traceback
import weakref
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper

from ddp_launcher.hydra_adapter.sweep import Batch, Sweep


class TiedSweep:
    def __init__(self, sweep: Sweep, resources: contextlib.ExitStack) -> None:
        self._sweep = sweep
        self._sweeper = next(iter(_sweepers_on_stack()), None)
        if self._sweeper is None:  # a launcher that is driven by hand lasts as long as its object
            weakref.finalize(self, resources.close)
            return
        sweeper: Any = self._sweeper
        run_sweeper = sweeper.sweep

        @functools.wraps(run_sweeper)
        def sweep_and_close(*args: Any, **kwargs: Any) -> Any:
            with resources:
                with sweep.running():
                    results = run_sweeper(*args, **kwargs)
                sweep.raise_first_failure()  # the sweeper may have let it pass
                return results

        sweeper.sweep = sweep_and_close
        if type(sweeper).validate_batch_is_legal is Sweeper.validate_batch_is_legal:
            sweeper.validate_batch_is_legal = sweep.compose_ahead
        # It raises at the first failure of a batch, and does nothing else with results.
        sweep.hides_failures = type(sweeper).__name__ == "BasicSweeper"

    def launch(self, batch: Batch, first_num: int) -> Sequence[JobReturn]:
        if self._sweeper:
            return self._sweep.launch(batch, first_num)
        with self._sweep.taking_signals():
            return self._sweep.launch(batch, first_num)


def _sweepers_on_stack() -> list[Sweeper]:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "setup")
    owners = (frame.f_locals.get("self") for frame in frames)
    return [owner for owner in owners if isinstance(owner, Sweeper)]
