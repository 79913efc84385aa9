"""Loading the user's script and task."""

import contextlib
import importlib
import importlib.util
import marshal
import os
import pickle
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from hydra.types import TaskFunction

from ddp_launcher.program import process_state
from ddp_launcher.program.sources import show_in_tracebacks
from ddp_launcher.protocol.program import Program, Script

# True while a rank runs the script's top level. A sweep that starts then lacks a `__main__` guard, and is refused.
is_loading = False


def load_task(program: Program) -> tuple[TaskFunction, set[str]]:
    """Also returns the overrides that the top level adds to sys.argv here, and did not add in the launcher."""
    assert program.task
    if program.script:
        run_as_main(program.script)
    else:
        sys.argv = list(program.argv)
        os.chdir(program.cwd)
    task: TaskFunction = pickle.loads(program.task)
    added = set(sys.argv).difference(program.argv, (program.script or program).argv)
    sys.argv = list(program.argv)
    os.chdir(program.cwd)
    process_state.restore(program.process_state)
    return task, {word for word in added if "=" in word and not word.startswith("-")}


def run_as_main(script: Script) -> None:
    """Run it under the name `__main__`, so that classes, loggers and checkpoints are as in a plain run."""
    sys.argv = list(script.argv)
    os.chdir(script.cwd)
    for entry in script.added_paths:
        with contextlib.suppress(ValueError):
            sys.path.remove(entry)
    code = marshal.loads(script.code)
    for file in {script.path, code.co_filename}:  # they differ on a node that got a copy of the project
        show_in_tracebacks(file, script.source)
    module = ModuleType("__main__")
    module.__file__ = script.path
    module.__loader__ = SourceFileLoader("__main__", script.path)
    if script.module:
        module.__spec__ = importlib.util.spec_from_file_location(script.module, script.path)
        module.__package__ = script.module.rpartition(".")[0]
    sys.modules["__main__"] = sys.modules["__mp_main__"] = module
    if module.__package__:
        importlib.import_module(module.__package__)
    exec(code, vars(module))
