"""`hydra-ddp status DIR...`"""

import argparse
import contextlib
import csv
import io
import json
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.errors import LauncherError
from ddp_launcher.report import text
from ddp_launcher.report.means_table import render_means
from ddp_launcher.report.paper.own import render_ending
from ddp_launcher.report.table import render_jobs
from ddp_launcher.report.writer import discard, is_terminal
from ddp_launcher.results.means import average, choose_groups
from ddp_launcher.results.rows import Results, SweepJobs, tabulate
from ddp_launcher.results.selection import HasCells, View, choose_jobs
from ddp_launcher.settings.keys import split_keys
from ddp_launcher.store.record import FORMAT
from ddp_launcher.store.records import require_sweep
from ddp_launcher.store.table import of_last_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dirs", type=Path, nargs="+", metavar="DIR", help="a sweep's folder (hydra.sweep.dir)")
    add("--mean-over", type=split_keys, action="extend", metavar="KEY", help="a row for each config, averaged over KEY")
    add("--where", action="append", default=[], metavar="KEY=VALUE", help="only rows with this value, or one of A,B")
    add("--columns", type=split_keys, action="extend", default=[], metavar="A,B", help="only these columns")
    add("--sort", metavar="KEY", help="order by a column: value, seconds, a swept key or a metric")
    add("--descending", action="store_true", help="put the highest first")
    add("--all", action="store_true", help="show every job, also those that later runs have superseded")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print every row with every column, for spreadsheets")
    formats.add_argument("--watch", action="store_true", help="show the live view until the sweep ends, then the table")
    formats.add_argument("--json", action="store_true", help="print every job's record, for scripts")


def execute(arguments: argparse.Namespace) -> None:
    over = arguments.mean_over
    if arguments.json and (over or arguments.columns):
        raise LauncherError("--json prints whole records. For --mean-over or --columns, use --csv.")
    sort = arguments.sort or ("job" if arguments.descending and not over else None)
    view = View(arguments.where, sort, arguments.descending, arguments.columns, arguments.all)
    folders = {folder.resolve(): folder for folder in arguments.dirs}.values()  # a folder named twice counts once
    if arguments.watch:
        _watch(arguments)
    # The states first, or a sweep that ends in between would seem to have been killed.
    states = {folder: queue.SweepState(folder) for folder in folders}
    sweeps = [SweepJobs.read(folder, is_live=state.is_live) for folder, state in states.items()]
    results = tabulate(sweeps, with_superseded=arguments.all)
    if arguments.json or arguments.csv:
        output = _as_json(results, view) if arguments.json else _as_csv(results, view, over)
        for sweep in sweeps:
            sys.stderr.writelines(f"{note}\n" for note in sweep.damage)
    else:
        queued = "".join(states[sweep.dir].describe(of_last_run(sweep.table.jobs)) for sweep in sweeps)
        output = _as_table(results, view, over) + queued
    # A reader such as `head` may leave early. Any other error, as from a full disk, fails the command.
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(output.encode(sys.stdout.encoding, "replace"))


def _watch(arguments: argparse.Namespace) -> None:
    from ddp_launcher.cli.watch import watch  # only this option needs rich's live display

    if len(arguments.dirs) > 1:
        raise LauncherError(f"--watch follows one sweep, and got {len(arguments.dirs)} folders.")
    for name in ("mean_over", "where", "columns", "sort", "descending", "all"):
        if getattr(arguments, name):
            option = "--" + name.replace("_", "-")
            raise LauncherError(f"--watch shows the live view, and {option} is for the table. Leave out one of them.")
    require_sweep(arguments.dirs[0])
    try:
        watch(arguments.dirs[0])
    except KeyboardInterrupt:
        print("\nThe sweep goes on.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # a reader such as `head` has left
        discard(sys.stdout)
        sys.exit()


def _as_table(results: Results, view: View, over: list[str] | None) -> str:
    if over:
        return render_means(average(results, over, view.where, every_job=view.every_job), view)
    is_plain = not (view.where or view.sort or view.columns or view.every_job) and len(results.sweeps) == 1
    return render_jobs(results, view) + (render_ending(results) if is_plain else "")


def _as_json(results: Results, view: View) -> str:
    jobs = [
        row.record.as_json()
        | {"status": row.cells["status"]}
        | {source[1]: row.cells[name] for source, name in results.names.items() if source[0] == "place"}
        for row in choose_jobs(results, view)
    ]
    is_live = any(sweep.is_live for sweep in results.sweeps)
    return json.dumps({"format": FORMAT, "live": is_live, "jobs": jobs}, indent=2) + "\n"


def _as_csv(results: Results, view: View, over: list[str] | None) -> str:
    rows: Sequence[HasCells]
    if over:
        means = average(results, over, view.where, every_job=view.every_job)
        rows, columns = choose_groups(means, view), view.columns or means.columns
    else:
        rows, columns = choose_jobs(results, view), view.columns or results.columns
    on_terminal, file = is_terminal(sys.stdout), io.StringIO()
    lines: list[Sequence[object]] = [columns, *([row.get(name) for name in columns] for row in rows)]
    csv.writer(file).writerows([text.csv_cell(value, on_terminal) for value in line] for line in lines)
    return file.getvalue()
