"""Stepping in where a script enters Hydra: after its arguments are parsed, and before any config is composed.

`@hydra.main` goes through `_run_hydra`, and so do the decorators that projects such as NeMo put in its place.
"""

import inspect
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from hydra._internal import utils
from hydra.types import TaskFunction

from ddp_launcher.system.private_names import require, unsupported


class RunHydra(Protocol):
    def __call__(self, task: TaskFunction = ...) -> None:
        """Let Hydra go on with the arguments as they are now, and with this task in place of the script's."""


# Takes the parsed arguments, which it may change, and the script's task.
Handler = Callable[[Namespace, TaskFunction, RunHydra], None]

_handler: Handler | None = None
_original: Any = None


def install() -> None:
    """Until `intercept` is called, Hydra behaves as before."""
    global _original
    if _original is not None:
        return
    require("hydra-core", utils, "_run_hydra")
    expected = ["args", "args_parser", "task_function", "config_path", "config_name", "caller_stack_depth"]
    if list(inspect.signature(utils._run_hydra).parameters) != expected:
        raise unsupported("hydra-core", "starts an app in another way")
    _original = utils._run_hydra
    for module in list(sys.modules.values()):  # some modules have imported the function by name
        # Not by attribute: that would wake a lazy module.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if namespace.get("_run_hydra") is _original:
            namespace["_run_hydra"] = _stand_in


def intercept(handler: Handler) -> None:
    global _handler
    install()
    _handler = handler


def given_overrides() -> list[str] | None:
    """The overrides of the `_run_hydra` call on the stack. None if the script has entered Hydra in another way."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    entry = next((frame for frame in frames if frame.f_code.co_name == "_run_hydra"), None)
    return None if entry is None else [*entry.f_locals["args"].overrides]


def _stand_in(
    args: Namespace,
    args_parser: object,
    task_function: TaskFunction,
    config_path: str | None,
    config_name: str | None,
    caller_stack_depth: int = 2,
) -> None:
    def run_hydra(task: TaskFunction = task_function) -> None:
        ours = 2 if _handler is None else 3  # frames between Hydra and its caller
        _original(args, args_parser, task, config_path, config_name, caller_stack_depth + ours)

    if _handler is None:
        run_hydra()
    else:
        _handler(args, task_function, run_hydra)
