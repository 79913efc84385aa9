"""Opening the sweep's folder for a run, and describing that run for the commands that come later."""

import functools
import glob
import logging
import os
import secrets
import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from ddp_launcher.app.setup import Setup
from ddp_launcher.backends import queue
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compose import identity
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.earlier import EarlierRuns
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.node.environment import OWN_HASH_SEED
from ddp_launcher.protocol.program import Program
from ddp_launcher.restart import surroundings
from ddp_launcher.search.goal import continue_goal
from ddp_launcher.settings.objectives import budget, for_each, objective_rule, objectives
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.settings.variables import HASH_SEED
from ddp_launcher.store import requests
from ddp_launcher.store.code import Manifest, SweepCode, keep_code
from ddp_launcher.store.sweep_info import SweepInfo, read_info

log = logging.getLogger(__name__)


def open_folder(setup: Setup, program: Program) -> tuple[SweepFolder, SweepInfo]:
    sweep_dir, rerun = setup.sweep_dir(), setup.invocation.rerun
    goal = _read_goal(setup)  # first, since a refusal must leave no folder behind
    queue.refuse_if_queued(sweep_dir)
    folder = SweepFolder(sweep_dir, setup.settings.resume)
    try:
        folder.info = info = describe_run(setup, program, folder.earlier, goal)
    except LauncherError:
        folder.close()
        raise
    queue.forget(folder.dir)
    requests.withdraw_stale(folder.dir)
    folder.digest_variables = functools.partial(
        surroundings.digest_variables, setup.invocation.environ_at_start(), info.salt
    )
    main, manifest = program.script, manifest_of(setup, program)
    files = {**program.sources.files, **({main.path: zlib.compress(main.source, 1)} if main else {})}
    ask_git = not (rerun and rerun.has_saved_code)
    keep = functools.partial(keep_code, folder.dir, files, manifest, ask_git=ask_git)
    folder.code = SweepCode(manifest.root, keep)
    return folder, info


def describe_run(setup: Setup, program: Program, earlier: EarlierRuns, goal: SweepInfo | None = None) -> SweepInfo:
    config, settings, rerun = setup.config, setup.settings, setup.invocation.rerun
    before, restart = read_info(Path(rerun.sweep_dir) if rerun else earlier.dir), setup.restart_in(str(earlier.dir))
    with hydra_state.current_job(config):
        output_subdir = OmegaConf.select(config, "hydra.output_subdir", throw_on_resolution_failure=False)
    info = replace(
        goal or _read_goal(setup),
        command=[sys.executable, *sys.orig_argv[1:]],
        cwd=(program.script or program).cwd,
        started_at=time.time(),
        output_subdir=output_subdir,
        ignore_keys=list(settings.ignore_keys or ()),
        sweep_dir=restart.sweep_dir,
        former_dirs=earlier.former_dirs,
        is_run_dir=restart.is_run_dir,
        first_overrides=restart.first_overrides,
        times=restart.times,
        salt=before.salt if earlier.started or rerun else secrets.token_hex(8),
    )
    environ, is_alone = setup.invocation.environ_at_start(), setup.backend_settings or settings.standalone
    engine = None if is_alone else surroundings.find_engine(environ, setup.invocation.is_from_shell())
    hash_seed = before.variables.get(HASH_SEED, OWN_HASH_SEED) if settings.resume else OWN_HASH_SEED
    info = surroundings.note_surroundings(info, {HASH_SEED: hash_seed} | environ, engine)
    read = identity.identify(config, 0, environ, conceal=lambda name, value: None).reads
    info = replace(info, variable_digests=surroundings.digest_variables(environ, info.salt, read))
    if settings.resume and not earlier.resumable():
        raw: Any = OmegaConf.to_container(config.hydra.sweep)
        advice = " To continue an earlier sweep, name its folder in hydra.sweep.dir." * ("${now:" in str(raw["dir"]))
        log.warning(f"There is nothing to resume in {earlier.dir}, so all jobs run.{advice}")
    return continue_goal(info, earlier) if info.objective else info


def with_anchored_patterns(settings: SweepSettings, program: Program) -> SweepSettings:
    """`shared_files` count from where the command was typed, and the script may have left that directory."""
    typed_in = glob.escape((program.script or program).cwd)
    patterns = (os.path.join(typed_in, os.path.expanduser(text)) for text in settings.shared_files or () if text)
    return replace(settings, shared_files=tuple(patterns))


def manifest_of(setup: Setup, program: Program) -> Manifest:
    main, run_command = program.script, setup.invocation.run_command
    return Manifest(
        root=os.path.dirname(main.path) if main else program.cwd,
        script=main.path if main else None,
        module=main.module if main else None,
        argv=(main or program).argv,
        cwd=(main or program).cwd,
        options=run_command.options if run_command else None,
        command=list(sys.orig_argv),
        first_path=next(entry for entry in program.path if not (main and entry in main.added_paths)),
    )


def _read_goal(setup: Setup) -> SweepInfo:
    with hydra_state.current_job(setup.config):
        (directions, metrics), rule = objectives(setup.config), objective_rule(setup.config)
        keys, budget_s = for_each(setup.config), budget(setup.config)
    mean_over = list(setup.settings.mean_over or ())
    if mean_over and directions and not rule:
        raise LauncherError(
            f"hydra.launcher.mean_over needs hydra/sweeper=ddp_optuna. This sweeper would tune {mean_over[0]}."
        )
    if setup.invocation.rerun:  # it has only some of a sweep's jobs, so none of them may be shown as the best
        return SweepInfo(mean_over=mean_over)
    return SweepInfo(
        directions=directions, metrics=metrics, objective=rule, mean_over=mean_over, for_each=keys, budget_s=budget_s
    )
