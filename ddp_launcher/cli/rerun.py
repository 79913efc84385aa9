"""`hydra-ddp rerun DIR JOB`"""

import argparse
import itertools
import os
from pathlib import Path

from ddp_launcher.app.rerun import Rerun
from ddp_launcher.errors import LauncherError
from ddp_launcher.store import records
from ddp_launcher.store.sweep_info import read_info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("job", type=int, metavar="JOB", help="the job's number")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir = arguments.dir.resolve()
    jobs = records.current_jobs(records.read_sweep(sweep_dir))
    record = next((record for record in jobs if record.job == arguments.job), None)
    if record is None or not record.attempts:
        raise LauncherError(f"No job {arguments.job} has run in {sweep_dir}. `hydra-ddp status` lists its jobs.")
    info = read_info(sweep_dir)
    if not info.command or record.world_size is None:
        raise LauncherError(f"The sweep in {sweep_dir} has not recorded how job {record.job} was started.")
    if others := [other.job for other in jobs if other.folder == record.folder and other is not record]:
        raise LauncherError(
            f"Job {record.job} shares its folder with job {others[0]}, so the config there may not be its own."
        )
    if info.output_subdir is None:
        raise LauncherError(f"Job {record.job} cannot run again: with hydra.output_subdir=null, no config was saved.")
    saved_config = sweep_dir / record.folder / info.output_subdir / "config.yaml"
    if not saved_config.is_file():
        raise LauncherError(f"Job {record.job} cannot run again without its config, {saved_config}.")
    folders = (sweep_dir / "reruns" / f"{record.job}-{count}" for count in itertools.count(1))
    folder = next(folder for folder in folders if not folder.exists())
    folder.mkdir(parents=True)
    folders_and_config = str(saved_config), str((sweep_dir / record.folder).resolve()), str(folder)
    rerun = Rerun(record.job, record.overrides, *folders_and_config, record.world_size, record.resolved)
    environ = {**os.environ, **rerun.as_variables()}
    if record.threads:
        environ["OMP_NUM_THREADS"] = str(record.threads)
    os.chdir(info.cwd)
    os.execve(info.command[0], info.command, environ)
