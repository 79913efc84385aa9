"""`hydra-ddp resume DIR [OVERRIDE...]`: the sweep's latest command again, in this folder and with `resume=true`."""

import argparse
import contextlib
import os
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from ddp_launcher.cli import asking, starting
from ddp_launcher.errors import LauncherError
from ddp_launcher.restart import command_line, surroundings
from ddp_launcher.restart.rerun import is_rerun_folder
from ddp_launcher.restart.restart import Restart
from ddp_launcher.settings.keys import key_of
from ddp_launcher.store.records import require_sweep
from ddp_launcher.store.sweep_info import SweepInfo, read_info

_RESUME = "hydra.launcher.resume=true"
_SET_BY_US = ("hydra.sweep.dir", "hydra.run.dir", "hydra.launcher.resume", "hydra.mode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="added to the sweep's command, or in place of its own for a key",
    )
    parser.add_argument("--dry-run", action="store_true", help="list what would run, stay or be moved")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir = Path(os.path.abspath(arguments.dir))
    require_sweep(arguments.dir)
    info = read_info(sweep_dir)
    _check_overrides(arguments.overrides)
    if is_rerun_folder(sweep_dir):
        raise LauncherError(f"{sweep_dir} holds a rerun. To repeat it, use `hydra-ddp rerun` on the sweep's folder.")
    if not info.command or _has_no_script(info.command):
        raise LauncherError(_explain_unknown_command(sweep_dir, arguments.overrides))
    overrides = [*arguments.overrides, _RESUME, *["hydra.launcher.dry_run=true"] * arguments.dry_run]
    command = command_line.replace_overrides(starting.with_working_python(info.command), overrides)
    folder = command_line.folder_override(str(sweep_dir), is_run_dir=info.is_run_dir)
    by_hand = command_line.replace_overrides(command, [folder])
    if not os.path.isdir(info.cwd):
        raise LauncherError(
            f"The sweep was started in {info.cwd}, which no longer exists. "
            f"If the project has moved, run this in its new place:\n  {shlex.join(by_hand)}"
        )
    if copy := starting.copy_of_project(sweep_dir, info):
        again = ["hydra-ddp", "resume", str(sweep_dir), *arguments.overrides]
        in_copy = [
            by_hand[0],
            *(re.sub(f"^{re.escape(info.cwd)}/", lambda _: f"{copy}/", word) for word in by_hand[1:]),
        ]
        raise LauncherError(
            f"The sweep has run the code in {info.cwd}, and {copy} has that script too. Which code is meant?\n"
            f"The original: cd {shlex.quote(info.cwd)} && {shlex.join(again)}\n"
            f"The copy: cd {shlex.quote(str(copy))} && {shlex.join(in_copy)}"
        )
    engine = starting.current_engine()
    variables = surroundings.variables_to_restore(info, os.environ, engine)
    assignments = "".join(f"{name}={shlex.quote(text)} " for name, text in variables.items())
    as_typed = f"cd {shlex.quote(info.cwd)} && {assignments}{shlex.join(by_hand)}"
    _check_engine(info, engine, arguments.overrides)
    if changed := surroundings.changed_variables(info, {**os.environ, **variables}):
        how = ", ".join(f"{name} (then {'set' if info.variable_digests[name] else 'unset'})" for name in changed)
        raise LauncherError(
            f"The sweep's config reads variables that have changed since it ran: {how}. Give them their old values. "
            f"Or, to run all jobs again with the new ones:\n  {as_typed}"
        )
    if not arguments.dry_run:
        _wait_for_cancel(sweep_dir)
    if not (engine or arguments.dry_run):  # under an engine, each task would print it
        print(f"Resuming with: {as_typed}", file=sys.stderr)
    restart = Restart(str(sweep_dir), info.is_run_dir, info.first_overrides, info.times, must_resume=True)
    command, restart = restart.naming_folder(command)
    starting.start(command, info.cwd, variables | restart.as_variables())


def _check_overrides(overrides: list[str]) -> None:
    for text in overrides:
        if starting.parse_override(text) is None:
            raise LauncherError(f"{text} is no override such as hydra.launcher.n_jobs=2 or seed=0,1,2.")
        if key_of(text) in _SET_BY_US:
            raise LauncherError(f"{text} cannot be given: `hydra-ddp resume` continues the sweep in DIR. Leave it out.")


def _check_engine(info: SweepInfo, engine: surroundings.Engine | None, overrides: list[str]) -> None:
    """Without its engine, a sweep's jobs would get fewer ranks, or would run on a login node."""
    has_chosen = not {"hydra.launcher.standalone", "hydra/launcher"}.isdisjoint(map(key_of, overrides))
    has_lost_tasks = info.is_one_of_tasks and not (engine and engine.has_tasks)
    if info.engine and (engine is None or has_lost_tasks) and not has_chosen:
        raise LauncherError(
            f"The sweep ran under {info.engine}, and this command does not. Start `hydra-ddp resume` in the way that "
            "the sweep was started, such as after mpirun or srun. To go on with this machine alone, add "
            "hydra.launcher.standalone=true, and the jobs' size in hydra.launcher.nproc_per_node."
        )


def _wait_for_cancel(sweep_dir: Path) -> None:
    """So that `hydra-ddp cancel DIR && hydra-ddp resume DIR` works."""
    if asking.is_being_cancelled(sweep_dir):
        print("Waiting until the cancelled sweep has ended.", file=sys.stderr)
        while asking.is_being_cancelled(sweep_dir):
            time.sleep(1)


def _has_no_script(command: list[str]) -> bool:
    """A notebook or an interactive Python, which would not start the sweep again."""
    return command[1:2] in ([], ["-"]) or "ipykernel_launcher" in command


def _explain_unknown_command(sweep_dir: Path, overrides: list[str]) -> str:
    """Hydra's multirun.yaml has all of it but the script's path."""
    ours = [*overrides, command_line.folder_override(str(sweep_dir), is_run_dir=False), _RESUME]
    head = f"The sweep in {sweep_dir} has not recorded a script's command."
    with contextlib.suppress(OSError, KeyError, TypeError, yaml.YAMLError):
        saved: Any = OmegaConf.to_container(OmegaConf.load(sweep_dir / "multirun.yaml"))
        hydra = saved["hydra"]
        name = [f"--config-name={hydra['job']['config_name']}"] if hydra["job"]["config_name"] else []
        typed = [*hydra["overrides"]["hydra"], *hydra["overrides"]["task"]]
        command = command_line.replace_overrides(["python", f"{hydra['job']['name']}.py", *name, "-m", *typed], ours)
        cwd = shlex.quote(hydra["runtime"]["cwd"])
        return f"{head} Check the script's path in this one, and run it:\n  cd {cwd} && {shlex.join(command)}"
    return f"{head} Run the command that started it again, and add:\n  {shlex.join(ours)}"
