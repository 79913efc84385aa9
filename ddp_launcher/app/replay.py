"""Running a user's command again in this process, from a script that was captured earlier."""

from ddp_launcher.app.invocation import Invocation, InvokedTask
from ddp_launcher.app.launcher_pass import LauncherPass
from ddp_launcher.backends.base import Allocation
from ddp_launcher.compat.hydra import entry
from ddp_launcher.program.script import run_as_main
from ddp_launcher.protocol.program import Script


def replay(script: Script, options: list[str] | None, allocation: Allocation | None = None) -> None:
    """`options` are those of `hydra-ddp run`, or None if `python` ran the script."""
    if options is None:
        entry.intercept(lambda _, task, run_hydra: run_hydra(InvokedTask(task, Invocation(allocation=allocation))))
        run_as_main(script)
    else:
        LauncherPass(script, options, allocation).run()
