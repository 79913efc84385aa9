"""How this launcher was started: by `python`, by one of our commands, or in a scheduler's allocation.

Our commands run the user's script, which calls Hydra, which makes the launcher. The only object of ours that Hydra
carries all that way is the task function, so the `Invocation` travels with it.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from hydra.types import TaskFunction

from ddp_launcher.backends.base import Allocation
from ddp_launcher.backends.peers import engines
from ddp_launcher.node.fork_server.head_start import HeadStart
from ddp_launcher.program.capture import environment_at_start
from ddp_launcher.protocol.program import Script
from ddp_launcher.restart.rerun import Rerun
from ddp_launcher.restart.restart import Restart
from ddp_launcher.settings import variables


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
    restart: Restart | None = None

    @property
    def is_detached(self) -> bool:
        return bool(self.restart and self.restart.is_detached)

    def is_from_shell(self) -> bool:
        """A detached launcher has no terminal. It counts as typed, since `detach` is refused under srun or mpirun."""
        return self.is_detached or engines.is_from_shell()

    def environ_at_start(self) -> dict[str, str]:
        """The variables from before the script's first line, for a launcher that is to run the script again."""
        environ = self.run_command.environ if self.run_command else environment_at_start()
        return {name: text for name, text in environ.items() if name != variables.RESTART}


class InvokedTask:
    def __init__(self, task: TaskFunction, invocation: Invocation) -> None:
        functools.update_wrapper(self, task, updated=())  # Hydra finds the config folder through `__wrapped__`
        self.task, self.invocation = task, invocation

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.task(*args, **kwargs)


def unwrap(task: TaskFunction) -> tuple[TaskFunction, Invocation]:
    """Takes the task that Hydra gives to a launcher, and returns the user's own."""
    task, invocation = (task.task, task.invocation) if isinstance(task, InvokedTask) else (task, Invocation())
    restart = Restart.requested()
    rerun = Rerun.read(restart.sweep_dir) if restart and restart.is_rerun else None
    return task, replace(invocation, restart=restart, rerun=rerun)
