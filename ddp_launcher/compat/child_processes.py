"""Stepping in where `multiprocessing` starts a process, in the parent and in the child."""

import functools
import runpy
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from ddp_launcher.system.private_names import require


def before_each_start(action: Callable[[BaseProcess], None]) -> None:
    start = BaseProcess.start

    @functools.wraps(start)
    def act_and_start(process: BaseProcess) -> None:
        action(process)
        start(process)

    BaseProcess.start = act_and_start  # type: ignore[method-assign, assignment]


def send_to_new_interpreters(spawn: ModuleType, item: object) -> None:
    """Each child unpickles `item` before it imports the script. `spawn` is `multiprocessing.spawn`."""
    require("Python", spawn, "get_preparation_data")
    prepare = spawn.get_preparation_data

    @functools.wraps(prepare)
    def with_item(name: str) -> dict[str, Any]:
        return {**prepare(name), "ddp_launcher": item}

    spawn.get_preparation_data = with_item  # type: ignore[attr-defined]


def replace_main_script(source_of: Callable[[str], bytes | None]) -> None:
    """A spawned child runs the script's file with `runpy`, which no import hook sees. None leaves a file as it is."""
    run_path = runpy.run_path

    def run_source(path_name: Any, init_globals: Any = None, run_name: Any = None) -> dict[str, Any]:
        if run_name != "__mp_main__" or (source := source_of(path_name)) is None:
            return run_path(path_name, init_globals, run_name)
        module = sys.modules[run_name] = ModuleType(run_name)
        module.__file__ = path_name
        exec(compile(source, path_name, "exec", dont_inherit=True), vars(module))
        return vars(module)

    runpy.run_path = run_source
