"""`hydra-ddp clean DIR --keep N [--sort KEY] [--descending] [--yes]`"""

import argparse
import contextlib
from pathlib import Path

from rich.filesize import decimal

from ddp_launcher.backends import queue
from ddp_launcher.clean.files import Cleaning, plan_cleaning
from ddp_launcher.clean.jobs import choose_jobs_to_keep
from ddp_launcher.errors import LauncherError
from ddp_launcher.report.text import escape
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.settings import parsers
from ddp_launcher.store.lock import holding_lock
from ddp_launcher.store.records import require_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("--keep", required=True, metavar="N", help="how many of the best jobs keep all their files")
    parser.add_argument("--sort", metavar="KEY", help="the column by which the first N are the best, as for status")
    parser.add_argument("--descending", action="store_true", help="the highest are the best")
    parser.add_argument("--yes", action="store_true", help="delete; without it, only list")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, keep = arguments.dir.resolve(), parsers.whole(0).check("--keep", arguments.keep)
    require_sweep(sweep_dir)
    if arguments.descending and not arguments.sort:
        raise LauncherError("--descending needs --sort KEY.")
    is_live = queue.SweepState(sweep_dir).is_live
    # The lock keeps a resume from starting in a folder that is being cleaned.
    with holding_lock(sweep_dir) if arguments.yes and not is_live else contextlib.nullcontext():
        sweep = SweepJobs.read(sweep_dir, is_live=is_live)
        if sweep.damaged:
            raise LauncherError(
                f"{sweep.damaged[0]} is damaged, so its job's files are unknown. Resume the sweep first."
            )
        choice = choose_jobs_to_keep(sweep, keep, arguments.sort, arguments.descending)
        plan = plan_cleaning(sweep, choice)
        print(f"Keeping the best whole: {', '.join(f'job {record.job}' for record in choice.best) or 'no job'}.")
        for cleaning in plan:
            if cleaning.files or cleaning.spared_because:
                print(escape(f"Job {cleaning.record.job} in {cleaning.record.folder}: {_describe(cleaning)}"))
            for path, _ in cleaning.files if arguments.yes else ():
                path.unlink(missing_ok=True)
    if others := sum(cleaning.others for cleaning in plan):
        print(f"{others} more file(s) stay, which a kept job needs, or which were not written while their job ran.")
    total = decimal(sum(size for cleaning in plan for _, size in cleaning.files))
    print(f"Deleted {total}." if arguments.yes else f"Nothing was deleted. With --yes, this frees {total}.")


def _describe(cleaning: Cleaning) -> str:
    if cleaning.spared_because:
        return f"left as it is, since {cleaning.spared_because}"
    largest, _ = max(cleaning.files, key=lambda file: file[1])
    more = f" and {len(cleaning.files) - 1} more" * (len(cleaning.files) > 1)
    return f"{decimal(sum(size for _, size in cleaning.files))}, {largest.name}{more}"
