"""Fixing a job: its config, settings, environment and folder, each checked."""

import dataclasses
import hashlib
import json
import os
import re
import traceback
from collections.abc import Sequence
from typing import Any

from hydra.core.utils import filter_overrides
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from ddp_launcher.coordinator.job import Job, describe
from ddp_launcher.coordinator.placement import Demand
from ddp_launcher.errors import LauncherError
from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.hydra_adapter.internals.loader import SweepLoader
from ddp_launcher.program import configs
from ddp_launcher.protocol import JobSpec, Script
from ddp_launcher.settings import parsers, variables
from ddp_launcher.settings.schema import JobSettings, read_settings

# Where and when a job runs, not what it computes: these may change before a resume.
_INCIDENTAL = re.compile(
    r"(SLURM|SGE|PET|OMPI|PMI|MASTER)_.*(?<!TASK_ID)|.*_VISIBLE_DEVICES|JOB_ID|HOSTNAME|TMPDIR|DDP_JOB_NUM|PWD"
)


class Composer:
    def __init__(self, loader: SweepLoader, script: Script | None, sweep_id: str) -> None:
        self._loader, self._script, self._sweep_id = loader, script, sweep_id
        self._environ = dict(os.environ)

    def verified(self, job: Job) -> Job:
        """The same job, composed again if the loader's short cuts turn out not to give Hydra's result."""
        return job if self._loader.verify(job.given) else self.compose(job.given, job.num)

    def compose(self, given: Sequence[str], num: int, folder: str | None = None) -> Job:
        """`folder` takes the place of the one that the config names."""
        overrides = filter_overrides(given)
        try:
            config = self._loader.load(given)
        except KeyError as error:
            raise _explain_unset_variable(error, describe(num, overrides)) from None
        hydra = config.hydra
        fingerprint = _fingerprint(config, num, self._environ)
        hydra.job.id, hydra.job.num = str(num), num
        try:
            with hydra_state.current_job(config):
                refuse_saved_key(config)
                # The folder first, since variables may name it.
                if folder:
                    hydra.sweep.subdir = configs.as_literal(os.path.relpath(folder, str(hydra.sweep.dir)))
                output_dir = os.path.abspath(os.path.join(str(hydra.sweep.dir), str(hydra.sweep.subdir)))
                hydra.runtime.output_dir = configs.as_literal(output_dir)
                names = [field.name for field in dataclasses.fields(JobSettings)]
                settings = read_settings(JobSettings, resolve_settings(config, names), self._environ)
                env_set = _resolve_env_set(hydra.job, self._environ)
        except (LauncherError, OmegaConfBaseException) as error:
            raise LauncherError(f"{describe(num, overrides)}: {error}") from None
        with flag_override(hydra.job, "struct", False):
            # Hydra resolves them again in the rank: 1.3 without the app's keys, and 1.4 twice over. So it gets
            # plain text only, while the rank has all of them from its start.
            hydra.job.env_set = {name: text for name, text in env_set.items() if "${" not in text and text != "???"}
        spec = JobSpec(
            num=num,
            run_id=f"{self._sweep_id}-{num}",
            config=configs.pack(config, self._script),
            output_dir=output_dir,
            env_set=env_set,
            init_process_group=settings.init_process_group,
            backend=settings.backend,
            devices_per_rank=settings.devices_per_rank,
            max_restarts=settings.max_restarts,
        )
        return Job(spec, given, list(overrides), _demand(settings, env_set), settings.timeout_s, fingerprint)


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
            # A copied value is text, whatever it looks like.
            value = environ[name] if name in job.env_copy else job.env_set[name]
        except OmegaConfBaseException as error:
            raise LauncherError(f"hydra.job.env_set.{name} has no value: {str(error).splitlines()[0]}") from None
        if value is None or OmegaConf.is_config(value) or "\0" in str(value):
            raise LauncherError(f"hydra.job.env_set.{name}={value!r} is not valid. Use text, a number or a boolean.")
        env_set[name] = str(value)
    if "MASTER_PORT" in env_set:
        parsers.PORT.check("hydra.job.env_set.MASTER_PORT", env_set["MASTER_PORT"])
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


def _fingerprint(config: DictConfig, num: int, environ: dict[str, str]) -> str:
    """What makes two jobs the same one. Stored records hold it, so it must not change between releases.

    The config is taken unresolved, which keeps `${now:}` out of it. What it reads from outside itself is added.
    """
    app: Any = OmegaConf.to_container(config, enum_to_str=True)
    hydra = app.pop("hydra")
    env_set = {name: value for name, value in hydra["job"]["env_set"].items() if not _INCIDENTAL.fullmatch(name)}
    choices = {group: option for group, option in hydra["runtime"]["choices"].items() if not group.startswith("hydra/")}
    text = str([app, env_set])
    read = {
        name: environ.get(name) for name in re.findall(r"\$\{oc\.env:\s*(\w+)", text) if not _INCIDENTAL.fullmatch(name)
    }
    uses_num = re.search(r"\$\{(hydra[.:]job\.(num|id)|oc\.env:DDP_JOB_NUM)\b", text)
    return hashlib.sha256(_canonical([app, env_set, choices, read, num if uses_num else None]).encode()).hexdigest()


def _canonical(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_canonical, value)) + "]"
    return json.dumps(value, default=str)
