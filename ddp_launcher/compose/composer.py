"""Turning overrides into a job: its config, settings, environment and folder, each checked."""

import dataclasses
import logging
import os
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import filter_overrides
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.hydra.loader import SweepLoader
from ddp_launcher.compose import differences, identity
from ddp_launcher.compose.checks import check_job
from ddp_launcher.coordinator.job import Job, describe
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.program import configs
from ddp_launcher.protocol.node import JobSpec, NodeInfo
from ddp_launcher.protocol.program import Script
from ddp_launcher.restart.rerun import Rerun
from ddp_launcher.restart.restart import MoveSweepDir
from ddp_launcher.settings import parsers, variables
from ddp_launcher.settings.schema import JobSettings, read_settings, refuse_unknown
from ddp_launcher.settings.submitit import SLURM_ONLY
from ddp_launcher.store.concealing import concealer
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo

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
        info: SweepInfo,
        *,
        rerun: Rerun | None = None,
        move_sweep_dir: MoveSweepDir = lambda config: None,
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
        self._info, self._conceal = info, concealer(info.salt)
        self._rerun, self._move_sweep_dir, self._job_defaults = rerun, move_sweep_dir, job_defaults
        self.on_first_job: Callable[[Job], None] | None = None  # called once, before a check that takes long
        self._lacking, self._shell_setup = lacking_variables, shell_setup
        self._warned: set[str] = set()

    def compose(self, given: Sequence[str], num: int, folder: str | None = None) -> Job:
        """If given, `folder` replaces the job folder that the config names."""
        job = self._compose(given, num, folder)
        check_job(job, self.nodes_for(job.demand))
        if on_first_job := self.on_first_job:
            self.on_first_job = None
            on_first_job(job)
        return job if self._loader.verify(given) else self._compose(given, num, folder)

    def is_group(self, key: str) -> bool:
        return self._loader.is_group(key.lstrip("+~").partition("@")[0])

    def differing_keys(self, job: Job, saved: str) -> list[str]:
        return differences.differing_keys(self._loader.load(job.given), self._hydra_folder(saved))

    def is_same_apart_from(self, keys: Sequence[str], job: Job, record: JobRecord, saved: str) -> bool:
        config = self._loader.load(job.given)
        if not differences.take_saved_values(config, keys, self._hydra_folder(saved)):
            return False
        try:
            alike = self._job_of(config, job.given, record.job, job.spec.output_dir)
        except LauncherError:  # today's config cannot work with the earlier values
            return False
        return alike.fingerprint == record.fingerprint and record.resolved in (None, alike.resolved)

    def paths_into(self, job: Job, folder: str) -> list[Path]:
        found = configs.paths_into(configs.unpack(job.spec.config), folder, apart_from=job.spec.output_dir)
        return [Path(folder, path).resolve() for _, _, path in found]

    def _hydra_folder(self, job_folder: str) -> Path:
        return Path(job_folder, self._info.output_subdir or ".hydra")

    def _compose(self, given: Sequence[str], num: int, folder: str | None) -> Job:
        try:
            config = self._loader.load(given)
        except KeyError as error:
            raise _explain_unset_variable(error, describe(num, filter_overrides(given))) from None
        if self._rerun:
            unchanged = self._loader.load(self._rerun.overrides_of(num, added=[])) if self._rerun.overrides else config
            self._rerun.restore_config(num, config, unchanged)
            self._rerun.restore_size(num, config)
        return self._job_of(config, given, num, folder)

    def _job_of(self, config: DictConfig, given: Sequence[str], num: int, folder: str | None) -> Job:
        hydra, overrides = config.hydra, filter_overrides(given)
        found = identity.identify(config, num, self._environ, self._conceal)
        keys_not_in_folder_name = differences.keys_not_in_folder_name(config)
        hydra.job.id, hydra.job.num = str(num), num
        try:
            with hydra_state.current_job(config):
                refuse_saved_key(config)
                refuse_unknown(hydra.launcher.keys() - self._explicit.keys() - SLURM_ONLY, None)  # from a swept file
                # The folder first, since variables may name it.
                self._move_sweep_dir(config)
                if folder:
                    hydra.sweep.subdir = configs.as_literal(os.path.relpath(folder, str(hydra.sweep.dir)))
                output_dir = os.path.abspath(os.path.join(str(hydra.sweep.dir), str(hydra.sweep.subdir)))
                hydra.runtime.output_dir = configs.as_literal(output_dir)
                chosen = {
                    name: value for name, value in resolve_settings(config, _JOB_SETTINGS).items() if value is not None
                }
                settings = read_settings(JobSettings, {**self._job_defaults, **chosen}, self._environ)
                stall_s = settings.stall_s if "stall_s" in chosen else None  # its default is in the config
                if stall_s is None and settings.on_stall == "fail":
                    raise LauncherError("hydra.launcher.on_stall=fail needs a time in hydra.launcher.stall_s.")
                env_set = _resolve_env_set(hydra.job, self._environ)
                self._warn_of_idle_settings(config, settings)
        except (LauncherError, OmegaConfBaseException) as error:
            raise LauncherError(f"{describe(num, overrides)}: {error}") from None
        demand = _demand(settings, env_set)
        sizes = self._sizes(demand)
        own_variables = {name: text for name, text in env_set.items() if not _is_interpolated(hydra.job, name)}
        own_variables[variables.JOB_NUM] = str(num)

        def conceal(name: str, value: str | None) -> str | None:
            return value if name in own_variables else self._conceal(name, value)  # Hydra saves the job's own ones

        resolved = identity.resolved_digest(config, self._environ | own_variables, sizes, conceal)
        named = identity.variables_named(config) if self._lacking or self._shell_setup else set()
        if self._shell_setup and named:
            resolved = identity.combined(resolved, list(self._shell_setup))
        if self._rerun:
            self._rerun.warn_if_changed(num, resolved)
            self._rerun.redirect(num, config)
            if threads := self._rerun.jobs[num].threads:
                env_set.setdefault("OMP_NUM_THREADS", str(threads))
        with flag_override(hydra.job, "struct", False):
            # Hydra resolves env_set again in the rank: 1.3 without the app's keys, and 1.4 twice over. So the config
            # keeps only values that resolving cannot change. The rank's environment has all of them from its start.
            hydra.job.env_set = {name: text for name, text in env_set.items() if "${" not in text and text != "???"}
        hash_seed = {name: text for name, text in self._info.variables.items() if name == variables.HASH_SEED}
        original = self._rerun.jobs[num] if self._rerun else None
        spec = JobSpec(
            num=num,
            run_id=f"{self._sweep_id}-{num}",
            config=configs.pack(config, self._script),
            output_dir=output_dir,
            env_set=hash_seed | {name: self._lacking[name] for name in named & self._lacking.keys()} | env_set,
            init_process_group=settings.init_process_group,
            backend=settings.backend,
            devices_per_rank=settings.devices_per_rank,
            max_restarts=settings.max_restarts,
            collect_metrics=settings.collect_metrics,
            objectives=tuple(self._info.metrics),
            original=(original.original_folder, original.found_files) if original else None,
        )
        job = Job(
            spec, given, list(overrides), demand, settings.timeout_s, found.fingerprint, resolved, sizes["WORLD_SIZE"]
        )
        config_name = hydra.job.config_name and hydra.job.config_name.removesuffix(".yaml")
        return dataclasses.replace(
            job,
            stall_s=stall_s,
            fails_on_stall=settings.on_stall == "fail",
            variables=found.variables,
            config_name=config_name,
            depends_on_num=found.depends_on_num,
            builds_variable_names=found.builds_variable_names,
            keys_not_in_folder_name=keys_not_in_folder_name,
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
