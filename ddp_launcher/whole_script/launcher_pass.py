"""`hydra-ddp run`: the launcher runs the script once, as a world of one, up to where it enters Hydra."""

import contextlib
import os
import sys
import traceback
from argparse import Namespace
from dataclasses import replace
from typing import NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import TaskFunction

from ddp_launcher.backends.base import Allocation
from ddp_launcher.compat.hydra import entry
from ddp_launcher.compat.import_hook import around_imports, is_only_a_search
from ddp_launcher.compat.stub_side_effects import stubbed_side_effects
from ddp_launcher.errors import LauncherError
from ddp_launcher.node import environment
from ddp_launcher.node.devices import check_against_inherited
from ddp_launcher.node.fork_server.head_start import HeadStart, is_worth_it
from ddp_launcher.program import own_code
from ddp_launcher.program.libraries import PRELOADED, choose_libraries
from ddp_launcher.program.script import run_as_main
from ddp_launcher.protocol.program import Script
from ddp_launcher.restart.invocation import Invocation, InvokedTask, RunCommand
from ddp_launcher.settings import schema
from ddp_launcher.system import network
from ddp_launcher.system.guest import gc_frozen, gc_paused
from ddp_launcher.whole_script.script_exit import ScriptExit

_WHY = "hydra-ddp runs the script once by itself, with WORLD_SIZE=1, up to where it calls its @hydra.main function."

# Any other name may be a file of the user's that builds on one of our launchers.
_HYDRAS_LAUNCHERS = ("basic", "joblib", "submitit_local", "submitit_slurm", "ray", "ray_aws", "rq")


class LauncherPass:
    def __init__(self, script: Script, options: list[str], allocation: Allocation | None = None) -> None:
        """`options` are torchrun's, as overrides."""
        self._script, self._options, self._allocation = script, options, allocation
        self._environ = dict(os.environ)  # what ranks get
        self._set_before: dict[str, str] = {}  # see `protocol.program.Libraries`
        self._path = list(sys.path)
        self._world: dict[str, str] = {}  # the environment of a rank in a world of one
        self._at_imports: list[dict[str, str]] = []  # the variables at the import of each preloaded library
        self._head_start: HeadStart | None = None
        self._until_entry = contextlib.ExitStack()

    def run(self) -> NoReturn:
        entry.intercept(self._enter)
        with contextlib.closing(network.bind(0, loopback=True)) as free:
            self._world = environment.world_of_one(self._environ, free.getsockname()[1])
        if (devices := _typed_devices(self._script.argv)) is not None:
            check_against_inherited(devices, self._environ)
            self._world |= environment.device_variables(devices, self._environ)
        _set_variables(self._environ, self._world)
        self._until_entry.enter_context(stubbed_side_effects())
        self._until_entry.enter_context(around_imports(PRELOADED, lambda _module: gc_paused()))
        sys.meta_path.insert(0, self)  # in front of that hook, which would hide the imports from `find_spec`
        try:
            run_as_main(self._script)  # if the script enters Hydra, `_enter` ends the process
        except SystemExit as leaving:
            if leaving.code or {"-h", "--help"} & set(self._script.argv):
                raise
        except Exception as error:
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != self._script.path:
                frames = frames.tb_next
            traceback.print_exception(type(error), error, frames or error.__traceback__)
            lines = [each.lineno for each in traceback.extract_tb(frames) if each.filename == self._script.path]
            code = f"{os.path.basename(self._script.path)}:{lines[-1]}" if lines else "the failing code"
            raise LauncherError(
                f"The script has raised the error above, so no job was started. {_WHY} "
                f"If {code} needs the other ranks or their GPUs, move it into that function."
            ) from None
        raise LauncherError(f"{self._script.argv[0]} ended without entering Hydra, so no job was started. {_WHY}")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """This object is on sys.meta_path to see which libraries the script imports. It finds nothing itself."""
        if name in PRELOADED:
            self._at_imports.append(dict(os.environ))
            if len(self._at_imports) == 1:
                self._set_before = {key: text for key, text in os.environ.items() if text != self._world.get(key)}
            with contextlib.suppress(Exception):  # without a head start, the fork server only starts later
                self._import_ahead(name)

    def _import_ahead(self, name: str) -> None:
        if is_worth_it(self._environ) and not is_only_a_search():
            self._head_start = self._head_start or HeadStart(self._environ, self._set_before, self._guess_ranks())
            self._head_start.add(name)

    def _guess_ranks(self) -> int | None:
        """The number of ranks that will run at once, if the command looks like one job."""
        if any("," in word or "(" in word for word in self._script.argv):
            return None
        sizes = [option.rpartition("=")[2] for option in self._options if ".nproc_per_node=" in option]
        return int(sizes[0]) if sizes and sizes[0].isdecimal() else None if sizes else 1

    def _enter(self, args: Namespace, task: TaskFunction, run_hydra: entry.RunHydra) -> NoReturn:
        script_exit = ScriptExit()
        try:
            with gc_frozen():
                run_hydra(InvokedTask(task, Invocation(self._prepare_sweep(args, task), self._allocation)))
        except BaseException as error:
            script_exit.leave(error)
        script_exit.leave(None)

    def _prepare_sweep(self, args: Namespace, task: TaskFunction) -> RunCommand:
        """Undoes the stubs and variables of the pass, and changes Hydra's arguments so that it starts our launcher."""
        self._until_entry.close()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        set_after = self._variables_set_after_imports()
        _set_variables(self._world, self._environ)  # the script's own variables stay, since the config may read them
        added_paths = own_code.import_path()
        for known in self._path:
            with contextlib.suppress(ValueError):
                added_paths.remove(known)
        script = replace(self._script, overrides=tuple(args.overrides), added_paths=tuple(added_paths))
        chosen = [override for override in args.overrides if override.lstrip("+").startswith("hydra/launcher=")]
        if chosen and chosen[-1].partition("=")[2] in _HYDRAS_LAUNCHERS:
            sys.exit(f"{chosen[-1]} does not go with `hydra-ddp run`, which uses hydra/launcher=ddp. Leave it out.")
        command = RunCommand(
            script,
            self._options,
            self._environ,
            self._set_before,
            set_after,
            self._head_start,
            args.multirun,
            bool(chosen),
        )
        if self._head_start and chosen and not chosen[-1].endswith("=ddp"):  # the ranks run elsewhere
            self._head_start.discard()
        elif self._head_start:
            self._head_start.add_the_rest(choose_libraries(("auto",), list(sys.modules), task))
        ours = ["hydra/launcher=ddp"] * (not chosen) + ["hydra.launcher.run_in_ranks=script", *self._options]
        args.overrides = ours + args.overrides
        if not (args.help or args.hydra_help or args.cfg or args.info or args.shell_completion):
            args.run, args.multirun = False, True
            args.overrides.append("hydra.mode=MULTIRUN")
        return command

    def _variables_set_after_imports(self) -> frozenset[str]:
        last = (self._at_imports or [self._world])[-1]
        return frozenset(
            name for name, _ in os.environ.items() ^ last.items() if last.get(name) == self._world.get(name)
        )


def _typed_devices(argv: list[str]) -> tuple[str, ...] | None:
    """`hydra.launcher.devices`, if the command has it. The config is known only after the pass."""
    typed = [word for word in argv if word.lstrip("+").startswith("hydra.launcher.devices=")]
    if not typed or "${" in typed[-1]:
        return None
    try:
        value = OverridesParser.create().parse_override(typed[-1]).value()
        return schema.read_settings(schema.SweepSettings, {"devices": value}, {}).devices
    except HydraException:  # a bad value, which is refused later
        return None


def _set_variables(before: dict[str, str], after: dict[str, str]) -> None:
    """Change only the variables that differ between `before` and `after`."""
    for name in {name for name, _ in before.items() ^ after.items()}:
        if name in after:
            os.environ[name] = after[name]
        else:
            os.environ.pop(name, None)
