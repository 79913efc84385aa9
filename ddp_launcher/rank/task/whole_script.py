"""`run_in_ranks=script`: the rank runs all of the script, and gets its job where that enters Hydra."""

from argparse import Namespace
from collections.abc import Callable

from hydra.core.global_hydra import GlobalHydra
from hydra.types import TaskFunction

from ddp_launcher.compat.hydra import entry
from ddp_launcher.program.script import run_as_main
from ddp_launcher.protocol.program import Script
from ddp_launcher.rank.task.hydra_job import HydraJob


def run_whole_script(script: Script, job: HydraJob, on_loaded: Callable[[], None]) -> None:
    first_overrides: list[str] | None = None

    def enter(args: Namespace, task: TaskFunction, go_on: Callable[[], None]) -> None:
        nonlocal first_overrides
        if first_overrides is None:
            first_overrides = list(args.overrides)
            on_loaded()
            try:
                job.run(task, differing_overrides={*args.overrides} ^ {*script.overrides})
            finally:
                GlobalHydra.instance().clear()  # as Hydra does when it leaves
            return
        # A further entry, as for a test after training, is a plain run. It must not start the sweep again.
        if args.overrides == first_overrides:
            args.overrides, args.multirun = job.overrides_for_plain_run(), False
        go_on()

    entry.intercept(enter)
    run_as_main(script)
