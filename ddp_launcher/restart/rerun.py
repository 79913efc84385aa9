"""The launcher's side of `hydra-ddp rerun`, which starts the sweep's own command again."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, flag_override

from ddp_launcher.compat.hydra.hydra_state import is_custom
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.job_folders import named_paths
from ddp_launcher.history.replacing import replace_jobs
from ddp_launcher.program.configs import as_literal, as_override_value, as_saved, override_for_sweep, paths_into
from ddp_launcher.restart.command_line import in_place_of
from ddp_launcher.search import results_file
from ddp_launcher.settings.keys import key_of
from ddp_launcher.store.lock import holding_lock

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RerunJob:
    record_id: str
    overrides: list[str]  # the original job's
    saved_config: str
    original_folder: str
    folder: str
    world_size: int
    threads: int | None
    resolved: str | None
    found_files: list[str]  # see `JobRecord.found_files`


@dataclass(frozen=True)
class Rerun:
    sweep_dir: str  # the original sweep's folder
    folder: str  # the rerun's own sweep folder
    jobs: dict[int, RerunJob]
    overrides: list[str]  # added by the user on the command line of `hydra-ddp rerun`
    replaces: bool
    has_saved_code: bool
    command: list[str] = dataclasses.field(default_factory=list)  # what `hydra-ddp rerun` has started

    @staticmethod
    def read(folder: str) -> "Rerun":
        data = json.loads(_file_in(Path(folder)).read_bytes())
        return Rerun(**{**data, "jobs": {int(num): RerunJob(**job) for num, job in data["jobs"].items()}})

    def save(self) -> None:
        (path := _file_in(Path(self.folder))).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(dataclasses.asdict(self)))

    def prepare(self, master: DictConfig) -> None:
        """Changes the sweep's config for the rerun: it gets its own folder, and each job runs on one node."""
        if self.replaces and master.hydra.sweeper.get("storage"):
            raise LauncherError(
                "--replace would leave the old results in hydra.sweeper.storage, since Optuna cannot change a finished "
                "trial. Leave out --replace. Or resume the search with hydra.sweeper.storage=null, replace the jobs, "
                "and resume it with a new hydra.sweeper.study_name: that study gets all trials."
            )
        launcher = {"nodes_per_job": 1, "standalone": True, "resume": False}
        override_for_sweep(master, {"sweep.dir": self.folder})
        override_for_sweep(master, {f"launcher.{name}": value for name, value in launcher.items()})
        for override in OverridesParser.create().parse_overrides(self.overrides):
            if override.key_or_group.startswith("hydra.launcher."):  # some of these hold for the whole sweep
                with flag_override(master.hydra, "readonly", False):
                    OmegaConf.update(master, override.key_or_group, override.value())
                    master.hydra.overrides.hydra.append(override.input_line)

    def given_jobs(self) -> dict[int, list[str]]:
        return {num: self.overrides_of(num, self.overrides) for num in self.jobs}

    def overrides_of(self, num: int, added: list[str]) -> list[str]:
        job = self.jobs[num]
        subdir = as_override_value(os.path.relpath(job.folder, self.folder))
        places = [f"hydra.sweep.subdir={subdir}", f"hydra.run.dir={as_override_value(job.folder)}"]
        by_key = {key_of(override): override for override in job.overrides}
        for override in added:
            by_key[key_of(override)] = in_place_of(by_key.get(key_of(override), ""), override)
        return [*places, *by_key.values()]

    def restore_config(self, num: int, config: DictConfig, unchanged: DictConfig) -> None:
        """Gives the job its saved config, since the config files may have changed. Unchanged keys keep their types.

        `config` is composed with the overrides that the user adds, and `unchanged` without them.
        """
        saved, now = OmegaConf.to_container(OmegaConf.load(self.jobs[num].saved_config)), as_saved(config)
        named = {tuple(re.split("[./]", key_of(override).rpartition("@")[2])) for override in self.overrides}
        wanted = _apply_changes(saved, as_saved(unchanged), now, named)
        if names := sorted(filter(is_custom, set(re.findall(r"\$\{([\w.]+):", str(wanted))))):
            log.warning(f"Job {num}'s config calls the resolver {', '.join(names)}, which may answer differently now.")
        with flag_override(config, ["struct", "readonly"], False):
            for key in {**now, **wanted}:
                if key not in wanted:
                    del config[key]
                elif repr(now.get(key, ...)) != repr(wanted[key]):
                    config[key] = wanted[key]

    def redirect(self, num: int, config: DictConfig) -> None:
        """A config may name the original job's folder, as with `hydra.run.dir=${output_dir}`. Puts in the new one.

        What was there before the job is its input, and so is what the user names now, such as its checkpoint.
        """
        job = self.jobs[num]
        inputs = named_paths(self.overrides) - {Path(job.original_folder)}
        with flag_override(config, "readonly", False):
            for section, key, path in paths_into(config, job.original_folder, apart_from=os.path.dirname(job.folder)):
                if not (Path(job.original_folder, path) in inputs or path.partition(os.sep)[0] in job.found_files):
                    section[key] = as_literal(os.path.normpath(os.path.join(job.folder, path)))

    def restore_size(self, num: int, config: DictConfig) -> None:
        """This cannot be an override, since Hydra 1.4 lets no job's overrides change the launcher's settings."""
        if "hydra.launcher.nproc_per_node" not in map(key_of, self.overrides):
            with flag_override(config.hydra, "readonly", False):
                config.hydra.launcher.nproc_per_node = self.jobs[num].world_size

    def warn_if_changed(self, num: int, resolved: str) -> None:
        if self.jobs[num].resolved not in (None, resolved) and not self.overrides:
            log.warning(f"A variable or setting that job {num}'s config refers to has changed since it ran.")

    @contextlib.contextmanager
    def replacing(self) -> Iterator[None]:
        """Keeps other sweeps out of the original folder. At the end, the jobs that are done replace their originals."""
        sweep_dir, names = Path(self.sweep_dir), {num: job.record_id for num, job in self.jobs.items()}
        with holding_lock(sweep_dir):
            try:
                yield
            finally:
                for_app = [override for override in self.overrides if not key_of(override).startswith("hydra.")]
                replace_jobs(sweep_dir, Path(self.folder), names, for_app)
                results_file.refresh(sweep_dir)


def is_rerun_folder(folder: Path) -> bool:
    return _file_in(folder).exists()


def _file_in(folder: Path) -> Path:
    return folder / ".ddp" / "rerun.json"


def _apply_changes(saved: Any, before: Any, after: Any, named: set[tuple[str, ...]]) -> Any:
    """`saved`, with what has changed from `before` to `after`, and with `after`'s values at the `named` paths."""
    if () in named:
        return after
    if not (isinstance(saved, dict) and isinstance(before, dict) and isinstance(after, dict)):
        return saved if repr(before) == repr(after) and not named else after
    changed = dict(saved)
    for key in {**before, **after}:
        below = {path[1:] for path in named if path[0] == str(key)}
        if key not in after:
            changed.pop(key, None)
        elif key in saved:
            changed[key] = _apply_changes(saved[key], before.get(key, ...), after[key], below)
        elif below or repr(before.get(key, ...)) != repr(after[key]):
            changed[key] = after[key]
    return changed
