"""Turning overrides into a job: its config, settings, environment and folder, each checked."""

import dataclasses
import logging
import os
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.core.utils import filter_overrides
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.app import identity
from ddp_launcher.app.rerun import Rerun
from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.coordinator.job import Job, describe
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.program import configs
from ddp_launcher.protocol.node import JobSpec, NodeInfo
from ddp_launcher.protocol.program import Script
from ddp_launcher.settings import parsers, variables
from ddp_launcher.settings.schema import JobSettings, read_settings, refuse_unknown
from ddp_launcher.settings.submitit import SLURM_ONLY

log = logging.getLogger(__name__)

_JOB_SETTINGS = [field.name for field in dataclasses.fields(JobSettings)]


class Composer:
    def __init__(
        self,
        loader: SweepLoader,
        script: Script | None,
        sweep_id: str,
        nodes_for: Callable[[Demand], list[NodeInfo]],
        explicit: dict[str, Any],
        rerun: Rerun | None,
        *,
        job_defaults: Mapping[str, Any] = {},
        lacking_variables: Mapping[str, str] = {},
        shell_setup: Sequence[str] = (),
    ) -> None:
        """`explicit` holds the settings in the sweep's own config.

        `lacking_variables` are set here but not on the nodes; those that a config reads join its env_set.
        `shell_setup` holds lines that a batch script runs first, and that may change what the config reads.
        """
        self._loader, self._script, self._sweep_id = loader, script, sweep_id
        self.nodes_for, self._explicit = nodes_for, explicit
        self._environ = dict(os.environ)
        self._rerun, self._job_defaults = rerun, job_defaults
        self._lacking, self._shell_setup = lacking_variables, shell_setup
        self._warned: set[str] = set()

    def verified(self, job: Job) -> Job:
        """The same job, composed again if the loader's cached result differs from Hydra's own."""
        return job if self._loader.verify(job.given) else self.compose(job.given, job.num)

    def move(self, job: Job, num: int, folder: str | None) -> Job:
        """The same job with another number or folder. Its config may refer to those, so it is composed again."""
        moved = self.compose(job.given, num, folder)
        kept = {name: getattr(job.spec, name) for name in ("terminal", "watched_metric", "is_old_search")}
        spec = dataclasses.replace(moved.spec, **kept)
        return dataclasses.replace(job, spec=spec, fingerprint=moved.fingerprint, resolved=moved.resolved)

    def compose(self, given: Sequence[str], num: int, folder: str | None = None) -> Job:
        """If given, `folder` replaces the job folder that the config names."""
        overrides = filter_overrides(given)
        try:
            config = self._loader.load(given)
        except KeyError as error:
            raise _explain_unset_variable(error, describe(num, overrides)) from None
        if self._rerun:
            unchanged = self._loader.load(self._rerun.overrides_of(num, added=[])) if self._rerun.overrides else config
            self._rerun.restore_config(num, config, unchanged)
            self._rerun.restore_size(num, config)
        hydra = config.hydra
        found = identity.identify(config, num, self._environ)
        hydra.job.id, hydra.job.num = str(num), num
        try:
            with hydra_state.current_job(config):
                refuse_saved_key(config)
                refuse_unknown(hydra.launcher.keys() - self._explicit.keys() - SLURM_ONLY, None)  # from a swept file
                # The folder first, since variables may name it.
                if folder:
                    hydra.sweep.subdir = configs.as_literal(os.path.relpath(folder, str(hydra.sweep.dir)))
                output_dir = os.path.abspath(os.path.join(str(hydra.sweep.dir), str(hydra.sweep.subdir)))
                hydra.runtime.output_dir = configs.as_literal(output_dir)
                chosen = {
                    name: value for name, value in resolve_settings(config, _JOB_SETTINGS).items() if value is not None
                }
                settings = read_settings(JobSettings, {**self._job_defaults, **chosen}, self._environ)
                env_set = _resolve_env_set(hydra.job, self._environ)
                self._warn_of_idle_settings(config, settings)
        except (LauncherError, OmegaConfBaseException) as error:
            raise LauncherError(f"{describe(num, overrides)}: {error}") from None
        demand = _demand(settings, env_set)
        sizes = self._sizes(demand)
        own_variables = {name: text for name, text in env_set.items() if not _is_interpolated(hydra.job, name)}
        resolved = identity.resolved_digest(
            config, {**self._environ, **own_variables, variables.JOB_NUM: str(num)}, sizes
        )
        named = identity.variables_named(config) if self._lacking or self._shell_setup else set()
        if self._shell_setup and named:
            resolved = identity.combined(resolved, list(self._shell_setup))
        if self._rerun:
            self._rerun.warn_if_changed(num, resolved)
            if threads := self._rerun.jobs[num].threads:
                env_set.setdefault("OMP_NUM_THREADS", str(threads))
        with flag_override(hydra.job, "struct", False):
            # Hydra resolves env_set again in the rank: 1.3 without the app's keys, and 1.4 twice over. So the config
            # keeps only values that resolving cannot change. The rank's environment has all of them from its start.
            hydra.job.env_set = {name: text for name, text in env_set.items() if "${" not in text and text != "???"}
        spec = JobSpec(
            num=num,
            run_id=f"{self._sweep_id}-{num}",
            config=configs.pack(config, self._script),
            output_dir=output_dir,
            env_set={name: self._lacking[name] for name in named & self._lacking.keys()} | env_set,
            init_process_group=settings.init_process_group,
            backend=settings.backend,
            devices_per_rank=settings.devices_per_rank,
            max_restarts=settings.max_restarts,
        )
        job = Job(
            spec, given, list(overrides), demand, settings.timeout_s, found.fingerprint, resolved, sizes["WORLD_SIZE"]
        )
        config_name = hydra.job.config_name and hydra.job.config_name.removesuffix(".yaml")
        return dataclasses.replace(
            job,
            stall_s=settings.stall_s,
            fails_on_stall=settings.on_stall == "fail",
            variables=found.variables,
            config_name=config_name,
            depends_on_num=found.depends_on_num,
            reads=found.reads,
        )

    def _sizes(self, demand: Demand) -> dict[str, int]:
        ranks = [demand.ranks_on(node) for node in self.nodes_for(demand) if demand.can_run_on(node)][: demand.nodes]
        world = sum(ranks)
        return {
            "WORLD_SIZE": world,
            "ROLE_WORLD_SIZE": world,
            "LOCAL_WORLD_SIZE": max(ranks, default=0),
            "GROUP_WORLD_SIZE": len(ranks),
        }

    def _warn_of_idle_settings(self, config: DictConfig, settings: JobSettings) -> None:
        names = [name for name in self._explicit if name not in _JOB_SETTINGS]
        warnings = [
            f"hydra.launcher.{name} holds for the whole sweep, which uses {self._explicit.get(name)}. "
            "A job's own value has no effect."
            for name, value in resolve_settings(config, names).items()
            if repr(value) != repr(self._explicit.get(name))
        ]
        if settings.backend != "auto" and not settings.init_process_group:
            warnings.append("hydra.launcher.backend has no effect without hydra.launcher.init_process_group=true.")
        for text in warnings:
            if text not in self._warned:
                self._warned.add(text)
                log.warning(text)


def _is_interpolated(job: DictConfig, name: str) -> bool:
    """A resume compares such a variable unresolved, since its resolved value may hold a time or a folder."""
    return name not in job.env_copy and OmegaConf.is_interpolation(job.env_set, name)


def _explain_unset_variable(error: KeyError, title: str) -> Exception:
    """Hydra reads `hydra.job.env_copy`'s variables from os.environ, and lets the bare KeyError through."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals is not vars(os):
        return error
    name = error.args[0]
    return LauncherError(
        f"{title}: hydra.job.env_copy names {name}, which is not set. Export it, or set it in hydra.job.env_set."
    )


def resolve_settings(config: DictConfig, names: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for name in names:
        try:
            value = config.hydra.launcher.get(name)
            settings[name] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            raise LauncherError(f"hydra.launcher.{name} has no value: {str(error).splitlines()[0]}") from None
    return settings


def refuse_saved_key(config: DictConfig) -> None:
    if variables.KEY in config.hydra.job.env_set:
        raise LauncherError(
            f"{variables.KEY} must not be in hydra.job.env_set or env_copy, since Hydra would save it. "
            "Export it in each launcher's shell."
        )


def _resolve_env_set(job: DictConfig, environ: dict[str, str]) -> dict[str, str]:
    env_set = {}
    for name in job.env_set:
        _check_name(name)
        try:
            # A value from env_copy is literal text, even if it holds `${`.
            value = environ[name] if name in job.env_copy else job.env_set[name]
        except OmegaConfBaseException as error:
            raise LauncherError(f"hydra.job.env_set.{name} has no value: {str(error).splitlines()[0]}") from None
        if value is None or OmegaConf.is_config(value) or "\0" in str(value):
            raise LauncherError(f"hydra.job.env_set.{name}={value!r} is not valid. Use text, a number or a boolean.")
        env_set[name] = str(value)
    if "MASTER_PORT" in env_set:
        parsers.PORT.check("hydra.job.env_set.MASTER_PORT", env_set["MASTER_PORT"])
    for name in env_set.keys() & set(variables.DEVICE_LISTS):
        parsers.DEVICE_TEXT.check(f"hydra.job.env_set.{name}", env_set[name])
    return env_set


def _check_name(name: str) -> None:
    setting = f"hydra.job.env_set.{name}"
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise LauncherError(f"{setting}: {name!r} is no variable name. Use letters, digits and _, and no digit first.")
    if instead := variables.IDENTITY.get(variables.ALIASES.get(name, name)):
        raise LauncherError(f"{setting} is refused, since the launcher gives each rank its {name}. Use {instead}.")
    if name == "ROCR_VISIBLE_DEVICES":
        raise LauncherError(f"{setting} is refused, since it renumbers the leased devices. Use HIP_VISIBLE_DEVICES.")


def _demand(settings: JobSettings, env_set: dict[str, str]) -> Demand:
    named = [variables.device_names(env_set[name]) for name in variables.DEVICE_LISTS if name in env_set]
    return Demand(
        nproc=settings.nproc_per_node,
        devices_per_rank=settings.devices_per_rank,
        nodes=settings.nodes_per_job,
        devices=named[0] if named else None,
        port=int(env_set["MASTER_PORT"]) if "MASTER_PORT" in env_set else None,
    )
