"""The `hydra-ddp` command. Each subcommand is a module beside this one, with `add_arguments` and `execute`."""

import argparse
import importlib
import sys

from ddp_launcher.errors import LauncherError

_COMMANDS = {
    "run": "run a Hydra script in place of torchrun: one job, or a sweep",
    "search": "tune a script's config: `run`, with short names for a search's settings",
    "status": "show the jobs of a running, finished or killed sweep",
    "table": "print a paper's table: methods by data sets, as mean and deviation over seeds",
    "report": "write a sweep's table, curves and timeline into one HTML file",
    "stacks": "show where each rank of the running jobs is, and what it waits for",
    "cancel": "stop some jobs of a running sweep, or all of it",
    "resize": "change how many jobs of a running sweep run at once",
    "resume": "continue a sweep that was stopped or killed",
    "rerun": "run jobs of a sweep again, in new folders",
    "clean": "free the disk of all but the best jobs",
    "doctor": "run a small real job, and say what works on this machine",
}
_WITH_SCRIPT = ("run", "search")  # the words after the script are its own


def main() -> None:
    parser = argparse.ArgumentParser(prog="hydra-ddp")
    commands = parser.add_subparsers(dest="command", required=True)
    chosen = None
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=name not in _WITH_SCRIPT)
        if sys.argv[1:2] == [name]:  # import no other command: `run` must load no library before the script
            module = importlib.import_module(f"ddp_launcher.cli.{name}")
            module.add_arguments(command)
            chosen = command
    # A subparser by itself also takes job numbers after an option, as in `rerun DIR --replace 3`.
    arguments = (
        parser.parse_args()
        if chosen is None or sys.argv[1] in _WITH_SCRIPT
        else chosen.parse_intermixed_args(sys.argv[2:])
    )
    try:
        module.execute(arguments)
    except (LauncherError, OSError) as error:
        sys.exit(str(error))
