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

import hydra
from hydra.core.override_parser.types import Glob, Override
from hydra.plugins.sweeper import Sweeper
from omegaconf import DictConfig

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import LauncherError


def find_sweeper() -> Sweeper | None:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "setup")
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner for owner in owners if isinstance(owner, Sweeper)), None)


def is_basic(sweeper: Sweeper) -> bool:
    return type(sweeper).__name__ == "BasicSweeper"


def is_grid(sweeper: Sweeper) -> bool:
    """Whether it leaves its jobs' results alone. hydra-list-sweeper does not even look whether they have failed."""
    return is_basic(sweeper) or type(sweeper).__name__ == "ListSweeper"


def wrap_sweep(sweeper: Any, wrapper: Callable[[list[str], Callable[[list[str]], Any]], Any]) -> None:
    """`wrapper` gets the arguments, and the sweeper's own `sweep`."""
    sweep = sweeper.sweep
    sweeper.sweep = functools.wraps(sweep)(lambda arguments: wrapper(arguments, sweep))


def allow_hydra_resolver(sweeper: Any, config: DictConfig) -> None:
    """Lets the sweeper resolve a `hydra.sweep.dir` that leads to `${hydra:runtime.cwd}`, as `hydra.run.dir` may.

    Hydra itself sets up that resolver only when a job starts.
    """

    def sweep_with_resolver(arguments: list[str], sweep: Callable[[list[str]], Any]) -> Any:
        with hydra_state.current_job(config):
            return sweep(arguments)

    wrap_sweep(sweeper, sweep_with_resolver)


def after_multirun(sweeper: Any, callbacks: Any, then: Callable[[BaseException | None], None]) -> None:
    """Calls `then` with the sweep's error, if any, when Hydra has nothing left to do but return to the script."""
    tell_callbacks, errors = callbacks.on_multirun_end, []

    def note_error(arguments: list[str], sweep: Callable[[list[str]], Any]) -> Any:
        try:
            return sweep(arguments)
        except BaseException as error:
            if hydra.__version__.startswith("1.3."):  # later versions call `on_multirun_end` after an error too
                then(error)
            errors.append(error)
            raise

    def on_multirun_end(*args: Any, **kwargs: Any) -> None:
        tell_callbacks(*args, **kwargs)
        then(errors[0] if errors else None)

    wrap_sweep(sweeper, note_error)
    callbacks.on_multirun_end = on_multirun_end


def adapt_if_basic(sweeper: Any, max_jobs: int, check_size: Callable[[int, int], None]) -> None:
    """Spare Hydra's basic sweeper from composing every job, and check a grid before it is built."""
    if not is_basic(sweeper):
        return
    sweeper.validate_batch_is_legal = lambda batch: None  # `launch` composes and checks the jobs
    if split_arguments := getattr(sweeper, "split_arguments", None):  # without it, `launch` refuses, only later

        def check_and_split(overrides: list[Override], *args: Any, **kwargs: Any) -> Any:
            if interval := next((each for each in overrides if each.is_interval_sweep()), None):
                raise LauncherError(
                    f"{interval.input_line} needs a search. Add hydra/sweeper=ddp_optuna, or list the values."
                )
            for each in overrides:
                if each.is_discrete_sweep() and not list(itertools.islice(each.sweep_iterator(), 1)):
                    hint = " glob(...) chooses among a config group's options, and does not match files." * isinstance(
                        each.value(), Glob
                    )
                    raise LauncherError(f"{each.input_line} has no values, so the sweep has no jobs.{hint}")
            check_size(_count_jobs(overrides, max_jobs + 1), max_jobs)
            return split_arguments(overrides, *args, **kwargs)

        sweeper.split_arguments = check_and_split


def grid_of(sweeper: Any, sweep: Callable[[list[str]], Any], arguments: list[str]) -> list[list[str]]:
    """The basic sweeper's jobs. Its `sweep` is left as soon as it has made them, since it writes files next."""

    class Made(Exception):
        pass

    def split_and_leave(*args: Any, **kwargs: Any) -> None:
        raise Made(split_arguments(*args, **kwargs))

    split_arguments, sweeper.split_arguments = sweeper.split_arguments, split_and_leave
    try:
        sweep(arguments)
    except Made as made:
        return [list(job) for batch in made.args[0] for job in batch]
    raise LauncherError(f"hydra.launcher.dry_run does not work with Hydra {hydra.__version__}.")


def _count_jobs(overrides: list[Override], most_for_each_key: int) -> int:
    """The size of the grid, without building it. Of two overrides for one key, the sweeper takes the later."""
    by_key = {override.get_key_element(): override for override in overrides}
    swept = (item for item in by_key.values() if item.is_sweep_override() and item.is_discrete_sweep())
    return math.prod(sum(1 for _ in itertools.islice(item.sweep_iterator(), most_for_each_key)) for item in swept)
