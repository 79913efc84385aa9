"""`hydra-ddp clean DIR --keep N [--sort KEY] [--descending] [--yes]`"""

import argparse
import contextlib
from pathlib import Path

from rich.filesize import decimal

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.report.text import escape
from ddp_launcher.results.queries import best_first
from ddp_launcher.results.rows import SweepJobs
from ddp_launcher.settings import parsers
from ddp_launcher.store.cleaning import Cleaning, plan_cleaning
from ddp_launcher.store.lock import holding_lock
from ddp_launcher.store.records import damaged_records, read_sweep
from ddp_launcher.store.sweep_info import read_info
from ddp_launcher.store.table_jobs import split_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("--keep", required=True, metavar="N", help="how many of the best jobs keep all their files")
    parser.add_argument("--sort", metavar="KEY", help="the column by which the first N are the best, as for status")
    parser.add_argument("--descending", action="store_true", help="the highest are the best")
    parser.add_argument("--yes", action="store_true", help="delete; without it, only list")


def execute(arguments: argparse.Namespace) -> None:
    sweep_dir, keep = arguments.dir.resolve(), parsers.whole(0).check("--keep", arguments.keep)
    read_sweep(sweep_dir)  # it refuses a folder without a sweep
    if arguments.descending and not arguments.sort:
        raise LauncherError("--descending needs --sort KEY.")
    if damaged := damaged_records(sweep_dir):
        raise LauncherError(f"{damaged[0]} is damaged, so its job's files are unknown. Resume the sweep first.")
    is_live = queue.SweepState(sweep_dir).is_live
    # The lock keeps a resume from starting in a folder that is being cleaned.
    with holding_lock(sweep_dir) if arguments.yes and not is_live else contextlib.nullcontext():
        records = read_sweep(sweep_dir)
        table, _ = split_table(records, is_live=is_live)
        ranked = best_first(sweep_dir, is_live=is_live, sort=arguments.sort, descending=arguments.descending)
        if keep and not arguments.sort:  # no job on a Pareto front is better than another
            keep = max(keep, len(SweepJobs(sweep_dir, is_live, table).winner.best))
        by_number = {record.job: record for record in table}
        configs = [[by_number[record.job] for record in group if record.job in by_number] for group in ranked]
        best = sorted((record for group in configs[:keep] for record in group), key=lambda record: record.job)
        plan = plan_cleaning(sweep_dir, records, best, configs, read_info(sweep_dir), is_live=is_live)
        print(f"Keeping the best whole: {', '.join(f'job {record.job}' for record in best) or 'no job'}.")
        for cleaning in plan:
            if cleaning.files or cleaning.spared_because:
                print(escape(f"Job {cleaning.record.job} in {cleaning.record.folder}: {_describe(cleaning)}"))
            for path, _ in cleaning.files if arguments.yes else ():
                path.unlink(missing_ok=True)
    total = decimal(sum(size for cleaning in plan for _, size in cleaning.files))
    print(f"Deleted {total}." if arguments.yes else f"Nothing was deleted. With --yes, this frees {total}.")


def _describe(cleaning: Cleaning) -> str:
    if cleaning.spared_because:
        return f"left as it is, since {cleaning.spared_because}"
    largest, _ = max(cleaning.files, key=lambda file: file[1])
    more = f" and {len(cleaning.files) - 1} more" * (len(cleaning.files) > 1)
    return f"{decimal(sum(size for _, size in cleaning.files))}, {largest.name}{more}"
