"""What `run_in_ranks=script` changes in the launcher, under `hydra-ddp run` and in the plugin form."""

import contextlib
import functools
import logging
import re
import sys
from dataclasses import replace
from typing import Any

import psutil
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from ddp_launcher.app import launcher_pass
from ddp_launcher.compat.hydra import entry
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import capture_script
from ddp_launcher.protocol.program import Libraries, Script

log = logging.getLogger(__name__)

_DEFAULT_RUN_DIR = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def capture(libraries: Libraries) -> tuple[Script, Libraries, dict[str, str]]:
    """Also gives the variables as they were before the script's first line, since each rank runs that again."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        log.warning(
            "The script uses the GPU before it enters Hydra, so the launcher holds GPU memory during the sweep."
        )
    if own := launcher_pass.current:
        return own.script, replace(libraries, set_before=own.set_before, set_after=own.set_after), own.environ
    entry.install()
    script, overrides = capture_script(is_first_launcher=False, is_whole=True), entry.given_overrides()
    if script is None or overrides is None:
        raise LauncherError(
            "hydra.launcher.run_in_ranks=script needs a script or module that calls a @hydra.main function. "
            "Use hydra.launcher.run_in_ranks=task."
        )
    return replace(script, overrides=tuple(overrides)), libraries, psutil.Process().environ()


def refuse_hidden_launcher(context: HydraContext, config: DictConfig) -> None:
    """`hydra-ddp run` chooses a launcher before it sees the config. That must not leave jobs on a login node."""
    if not (launcher_pass.current and launcher_pass.current.chose_launcher):
        return
    overrides: Any = OmegaConf.to_container(config.hydra.overrides.task)  # unresolved
    groups = [text for text in overrides if not re.search(r"[,($]", text)]
    with contextlib.suppress(HydraException):  # a choice that only a swept group makes
        defaults = context.config_loader.compute_defaults_list(config.hydra.job.config_name, groups, RunMode.MULTIRUN)
        name = str(defaults.overrides.known_choices.get("hydra/launcher"))
        if name.startswith("ddp_"):
            sys.exit(f"The config chooses {name}. Under `hydra-ddp run`, add hydra/launcher={name} to the command.")


def stop_after_sweep(context: HydraContext) -> None:
    """What follows the entry is the ranks' to run. Call it after the program is captured."""
    callbacks: Any = context.callbacks
    tell_callbacks = callbacks.on_multirun_end

    @functools.wraps(tell_callbacks)
    def tell_and_exit(*args: Any, **kwargs: Any) -> None:
        tell_callbacks(*args, **kwargs)
        if sys.exc_info()[1] is None:  # Hydra 1.4 also calls it while an error is on its way
            raise SystemExit(0)

    if not launcher_pass.current:
        callbacks.on_multirun_end = tell_and_exit


def choose_folder(config: DictConfig) -> None:
    """One job under `hydra-ddp run` goes where it would under torchrun, if the user has said where that is."""
    hydra: Any = OmegaConf.to_container(config.hydra)
    typed = {override.lstrip("+").partition("=")[0] for override in hydra["overrides"]["hydra"]}
    overrides = OverridesParser.create().parse_overrides(hydra["overrides"]["task"]) if launcher_pass.current else []
    is_one_job = (
        launcher_pass.current
        and not launcher_pass.current.asked_for_sweep
        and hydra["sweeper"]["_target_"].endswith(".BasicSweeper")
        and not hydra["sweeper"].get("params")
        and not any(override.is_sweep_override() for override in overrides)
    )
    if is_one_job and hydra["run"]["dir"] != _DEFAULT_RUN_DIR and not typed & {"hydra.sweep.dir", "hydra.sweep.subdir"}:
        with read_write(config.hydra):
            config.hydra.sweep.dir = "${hydra.run.dir}"
            config.hydra.overrides.hydra.extend(["hydra.sweep.dir=${hydra.run.dir}", "hydra.sweep.subdir=."])
    elif "hydra.run.dir" in typed:
        log.warning("hydra.run.dir has no effect in a sweep. Use hydra.sweep.dir.")
