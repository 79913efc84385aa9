"""How this launcher was started: by `python`, by `hydra-ddp run` or `rerun`, and in a scheduler's allocation or not.

Our commands run the user's script, which calls Hydra, which makes the launcher. The only object of ours that Hydra
carries all that way is the task function, so the `Invocation` travels with it.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from hydra.types import TaskFunction

from ddp_launcher.app.rerun import Rerun
from ddp_launcher.backends.base import Allocation
from ddp_launcher.node.fork_server.head_start import HeadStart
from ddp_launcher.protocol.program import Script


@dataclass(frozen=True)
class RunCommand:
    """What `hydra-ddp run` knows when its pass through the script enters Hydra."""

    script: Script
    options: list[str]  # torchrun's, as overrides
    environ: dict[str, str]  # as before the script's first line
    set_before: dict[str, str]  # for these two, see `protocol.program.Libraries`
    set_after: frozenset[str]
    head_start: HeadStart | None
    has_multirun_flag: bool
    names_launcher: bool  # the user has typed hydra/launcher=...


@dataclass(frozen=True)
class Invocation:
    run_command: RunCommand | None = None
    allocation: Allocation | None = None
    rerun: Rerun | None = None


class InvokedTask:
    def __init__(self, task: TaskFunction, invocation: Invocation) -> None:
        functools.update_wrapper(self, task, updated=())  # Hydra finds the config folder through `__wrapped__`
        self.task, self.invocation = task, invocation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.task(*args, **kwargs)


def unwrap(task: TaskFunction) -> tuple[TaskFunction, Invocation]:
    """Takes the task that Hydra gives to a launcher, and returns the user's own."""
    task, invocation = (task.task, task.invocation) if isinstance(task, InvokedTask) else (task, Invocation())
    return task, replace(invocation, rerun=Rerun.requested())
