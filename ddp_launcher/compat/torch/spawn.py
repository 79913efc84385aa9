"""What we need to know of the workers that `torch.multiprocessing.spawn` and `start_processes` start."""

import functools
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

MODULE = "torch.multiprocessing.spawn"


def worker_index(process: BaseProcess) -> int | None:
    """The first argument of the worker's function. None for any other process, and if these private names change."""
    target = getattr(process, "_target", None)
    arguments: tuple[Any, ...] = getattr(process, "_args", ())
    is_worker = getattr(target, "__module__", None) == MODULE and len(arguments) > 1 and type(arguments[1]) is int
    return arguments[1] if is_worker else None


def after_each_join(spawn: ModuleType, action: Callable[[list[BaseProcess]], None]) -> None:
    """`action` gets the workers whenever the parent has waited for one. What it raises replaces torch's error."""
    join = spawn.ProcessContext.join

    @functools.wraps(join)
    def join_and_act(context: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return join(context, *args, **kwargs)
        finally:
            action(context.processes)

    spawn.ProcessContext.join = join_and_act
