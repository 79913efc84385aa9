"""`hydra-ddp rerun DIR [JOB...] [--where KEY=VALUE] [--replace] [--saved-code] [OVERRIDE...]`"""

import argparse
import itertools
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from omegaconf import OmegaConf

from ddp_launcher.backends import queue
from ddp_launcher.cli import starting
from ddp_launcher.errors import LauncherError
from ddp_launcher.restart import surroundings
from ddp_launcher.restart.rerun import Rerun, RerunJob
from ddp_launcher.restart.restart import Restart
from ddp_launcher.results.queries import matching_records
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.settings.keys import key_of
from ddp_launcher.store.code import code_file
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.sweep_info import SweepInfo, read_info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("words", nargs="*", metavar="JOB|OVERRIDE", help="job numbers, and overrides such as epochs=50")
    parser.add_argument("--where", action="append", default=[], metavar="KEY=VALUE", help="the jobs with this value")
    parser.add_argument("--replace", action="store_true", help="let each new result take the old one's place")
    parser.add_argument("--saved-code", action="store_true", help="run the code that the sweep has kept, not today's")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, overrides = arguments.dir.resolve(), [word for word in arguments.words if not word.isdecimal()]
    sweep = SweepJobs.read(sweep_dir, is_live=False)
    chosen = _choose(sweep, [int(word) for word in arguments.words if word.isdecimal()], arguments.where)
    _check_overrides(overrides, _varied_keys(sweep) if arguments.replace else set())
    if arguments.replace and queue.SweepState(sweep_dir).is_live:
        raise LauncherError(f"The sweep in {sweep_dir} is still running. Wait for it, or leave out --replace.")
    info = _info_of(chosen, sweep_dir)
    jobs = {record.job: _describe(record, sweep, info) for record in chosen}
    command = starting.with_working_python(info.command)
    if arguments.saved_code:
        command = [command[0], "-m", "ddp_launcher.whole_script.replay", str(_saved_code(chosen, sweep_dir))]
    if not os.path.isdir(info.cwd):
        raise LauncherError(
            f"The sweep was started in {info.cwd}, which no longer exists. "
            "If the project has moved, resume the sweep in its new place first."
        )
    if not arguments.saved_code and (copy := starting.copy_of_project(sweep_dir, info)):
        raise LauncherError(
            f"The sweep has run the code in {info.cwd}, and {copy} has that script too. To rerun with the original's "
            "code, give this command there. For the copy's, resume the sweep in the copy first."
        )
    variables = surroundings.variables_to_restore(info, os.environ, starting.current_engine())
    if arguments.replace and (changed := surroundings.changed_variables(info, {**os.environ, **variables})):
        raise LauncherError(
            f"The jobs' config reads {', '.join(changed)}, which had another value when they ran, so the reruns would "
            "be other jobs. Restore that value, or leave out --replace."
        )
    # One job has its folder to itself. Several are one sweep, whose records are in a folder beside theirs.
    folder = jobs[chosen[0].job].folder if len(jobs) == 1 else _unused_folder(sweep_dir, "sweep")
    rerun = Rerun(str(sweep_dir), folder, jobs, overrides, arguments.replace, arguments.saved_code, command)
    for job in jobs.values():
        os.makedirs(job.folder)
    rerun.save()
    threads = {"OMP_NUM_THREADS": str(chosen[0].threads)} if chosen[0].threads else {}
    starting.start(command, info.cwd, variables | threads | Restart(folder, is_rerun=True).as_variables())


def _choose(sweep: SweepJobs, nums: list[int], conditions: list[str]) -> list[JobRecord]:
    """If a job has two rows, since it has run again without a result, the later one that matches."""
    if not (nums or conditions):
        raise LauncherError("Name the jobs to run again: by their numbers, or with --where KEY=VALUE.")
    if missing := sorted(set(nums) - {record.job for record in sweep.table.jobs if record.attempts}):
        raise LauncherError(f"No job {missing[0]} has run in {sweep.dir}. `hydra-ddp status` lists its jobs.")
    matching = matching_records(sweep, conditions) if conditions else sweep.table.jobs
    by_number = {record.job: record for record in matching if record.attempts}
    chosen = [record for num, record in by_number.items() if num in nums or not nums]
    if not chosen:
        raise LauncherError(f"None of these jobs has run with {' '.join(conditions)}. `hydra-ddp status` lists them.")
    return chosen


def _info_of(chosen: list[JobRecord], sweep_dir: Path) -> SweepInfo:
    """Of the latest run among these jobs. The folder's other runs may have had another script or primary config."""
    infos = {run: read_info(sweep_dir, run) for run in sorted({record.run for record in chosen})}
    without_overrides = {
        (info.cwd, *(word for word in info.command[1:] if "=" not in word or word.startswith("-")))
        for info in infos.values()
    }
    if len(without_overrides) > 1:
        raise LauncherError(
            f"Different commands have started these jobs. Take one run at a time: --where run={min(infos)}"
        )
    info = infos[max(infos)]
    return replace(info, command=read_info(sweep_dir).command[:1] + info.command[1:])  # with the latest run's Python


def _varied_keys(sweep: SweepJobs) -> set[str]:
    """Those that a search has drawn, or to which the jobs' own overrides give different values."""
    jobs = sweep.table.jobs
    own = {line.lstrip("+") for record in jobs for line in record.overrides if line not in record.rerun_overrides}
    counts = Counter(map(key_of, own))
    drawn = {key_of(key) for record in jobs if record.trial for key in record.trial.params}
    return drawn | {key for key, count in counts.items() if count > 1}


def _check_overrides(overrides: list[str], varied: set[str]) -> None:
    for text in overrides:
        if (override := starting.parse_override(text)) is None:
            raise LauncherError(f"{text} is neither a job's number nor an override such as epochs=50.")
        if override.is_sweep_override():
            raise LauncherError(f"{text} is a sweep, and a rerun takes one value. Quote it if it is meant as text.")
        if key_of(text).startswith(("hydra/", "hydra.sweep", "hydra.run.")):
            raise LauncherError(f"{text} cannot be changed: a rerun uses the sweep's launcher, and folders of its own.")
        if key_of(text) in varied:
            raise LauncherError(f"{text} changes a value that tells the sweep's jobs apart. Drop it, or --replace.")


def _describe(record: JobRecord, sweep: SweepJobs, info: SweepInfo) -> RerunJob:
    sweep_dir, in_folder = sweep.dir, (other for other in sweep.table.jobs if other.folder == record.folder)
    if not info.command or record.world_size is None:
        raise LauncherError(f"The sweep in {sweep_dir} has not recorded how job {record.job} was started.")
    if others := [other.job for other in in_folder if other.attempts and other.fingerprint != record.fingerprint]:
        raise LauncherError(
            f"Job {record.job} shares its folder with job {others[0]}, so the config there may not be its own."
        )
    if info.output_subdir is None:
        raise LauncherError(f"Job {record.job} cannot run again: with hydra.output_subdir=null, no config was saved.")
    original = (sweep_dir / record.folder).resolve()
    if not (config := original / info.output_subdir / "config.yaml").is_file():
        raise LauncherError(f"Job {record.job} cannot run again without its config, {config}.")
    overrides = [*record.overrides, *_variable_overrides(config.with_name("hydra.yaml"))]
    folder = _unused_folder(sweep_dir, str(record.job))
    return RerunJob(
        record.id,
        overrides,
        str(config),
        str(original),
        folder,
        record.world_size,
        record.threads,
        record.resolved,
        record.found_files,
    )


def _variable_overrides(saved: Path) -> list[str]:
    """The command of a later run may set other variables than the command of this job's run did."""
    typed = OmegaConf.to_container(OmegaConf.load(saved).hydra.overrides.hydra) if saved.is_file() else []
    return [
        f"++{text.lstrip('+')}" for text in map(str, typed or ()) if text.lstrip("+").startswith("hydra.job.env_set")
    ]


def _saved_code(chosen: list[JobRecord], sweep_dir: Path) -> Path:
    for record in chosen:
        if not (record.code and code_file(sweep_dir, record.code).is_file()):
            raise LauncherError(f"The sweep has not kept the code of job {record.job}. Leave out --saved-code.")
    if len(versions := sorted({str(record.code) for record in chosen})) > 1:
        raise LauncherError(f"These jobs ran different code. Take one version at a time: --where code={versions[0]}")
    return code_file(sweep_dir, versions[0])


def _unused_folder(sweep_dir: Path, name: str) -> str:
    folders = (sweep_dir / "reruns" / f"{name}-{count}" for count in itertools.count(1))
    return str(next(folder for folder in folders if not folder.exists()))
