"""What `run_in_ranks=script` changes in the launcher, under `hydra-ddp run` and under `python SCRIPT -m`."""

import contextlib
import logging
import re
import sys
from dataclasses import replace
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import entry, hydra_state
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import capture_script, environment_at_start
from ddp_launcher.program.configs import override_for_sweep
from ddp_launcher.protocol.program import Libraries, Script
from ddp_launcher.restart.invocation import Invocation, RunCommand

log = logging.getLogger(__name__)

_DEFAULT_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def capture(libraries: Libraries, run_command: RunCommand | None) -> tuple[Script, Libraries, dict[str, str]]:
    """Also returns the environment from before the script's first line, since each rank runs the script again."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        log.warning(
            "The script uses the GPU before it enters Hydra, so the launcher holds GPU memory during the sweep."
        )
    if run_command:
        libraries = replace(libraries, set_before=run_command.set_before, set_after=run_command.set_after)
        return run_command.script, libraries, run_command.environ
    entry.install()
    script, overrides = capture_script(is_first_launcher=False, is_whole=True), entry.given_overrides()
    if script is None or overrides is None:
        raise LauncherError(
            "hydra.launcher.run_in_ranks=script needs a script or module that calls a @hydra.main function. "
            "Use hydra.launcher.run_in_ranks=task."
        )
    return replace(script, overrides=tuple(overrides)), libraries, environment_at_start()


def refuse_hidden_launcher(context: HydraContext, config: DictConfig, run_command: RunCommand) -> None:
    """`hydra-ddp run` picks `ddp` before it sees the config. A config's choice of another of ours must not be lost."""
    if run_command.names_launcher:
        return
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)  # unresolved
    groups = [text for text in overrides if not re.search(r"[,($]", text)]
    with contextlib.suppress(HydraException):  # the defaults list may need a swept group, which is left out here
        defaults = context.config_loader.compute_defaults_list(config.hydra.job.config_name, groups, RunMode.MULTIRUN)
        name = str(defaults.overrides.known_choices.get("hydra/launcher"))
        # A launcher file of the user's own has one of ours in its defaults list.
        is_ours = any(str(each.config_path).startswith("hydra/launcher/ddp") for each in defaults.defaults)
        if is_ours and name != "ddp":
            sys.exit(f"The config chooses {name}. Under `hydra-ddp run`, add hydra/launcher={name} to the command.")


def use_run_dir(config: DictConfig, invocation: Invocation) -> bool:
    """A single job under `hydra-ddp run` uses `hydra.run.dir`, as under torchrun, if the user has set that."""
    if invocation.restart and not invocation.restart.is_run_dir:
        return False
    hydra: Any = OmegaConf.to_container(config.hydra)
    typed = {override.lstrip("+").partition("=")[0] for override in hydra["overrides"]["hydra"]}
    overrides = OverridesParser.create().parse_overrides(hydra["overrides"]["task"]) if invocation.run_command else []
    is_one_job = (
        invocation.run_command
        and not invocation.run_command.has_multirun_flag
        and hydra["sweeper"]["_target_"].endswith(".BasicSweeper")
        and not hydra["sweeper"].get("params")
        and not any(override.is_sweep_override() for override in overrides)
    )
    if is_one_job and hydra["run"]["dir"] != _DEFAULT_RUN_DIR and not typed & {"hydra.sweep.dir", "hydra.sweep.subdir"}:
        with hydra_state.current_job(config):
            run_dir = str(config.hydra.run.dir)  # resolved once, as in a plain run, since it may hold a random name
        override_for_sweep(config, {"sweep.dir": run_dir, "sweep.subdir": "."})
        return True
    return False
