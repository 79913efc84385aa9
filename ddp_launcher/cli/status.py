"""`hydra-ddp status DIR`"""

import argparse
import contextlib
import csv
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.report import text
from ddp_launcher.report.table import render_table
from ddp_launcher.report.writer import is_terminal
from ddp_launcher.results.rows import describe_damage, shown_status, tabulate
from ddp_launcher.store.records import FORMAT, JobRecord, current_jobs, read_sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("--sort", metavar="KEY", help="order by a column: value, seconds, a swept key or a metric")
    parser.add_argument("--descending", action="store_true", help="put the highest first")
    parser.add_argument("--all", action="store_true", help="give every job a row, however many there are")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--csv", action="store_true", help="print every job with every column, for spreadsheets")
    formats.add_argument("--json", action="store_true", help="print every job's record, for scripts")


def execute(arguments: argparse.Namespace) -> None:
    if arguments.descending and not arguments.sort:
        arguments.sort = "job"
    state = queue.SweepState(arguments.dir)  # first, or a sweep that ends in between would seem to have been killed
    render = _as_json if arguments.json else _as_csv if arguments.csv else _as_table
    output = render(records := read_sweep(arguments.dir), state.is_live, arguments)
    if render is _as_table:
        output += state.describe(current_jobs(records))
    if arguments.json or arguments.csv:  # the table names them itself
        for note in describe_damage(arguments.dir):
            print(note, file=sys.stderr)
    # A reader such as `head` may leave early. Any other error, as from a full disk, fails the command.
    with contextlib.suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
        stdout.write(output.encode(sys.stdout.encoding, "replace"))


def _as_table(records: list[JobRecord], is_live: bool, arguments: argparse.Namespace) -> str:
    shown = records if arguments.all else current_jobs(records)
    others = len(records) - len(shown)
    note = f"{others} more from earlier runs in this folder: add --all.\n" if others else ""
    order = {"sort": arguments.sort, "descending": arguments.descending}
    table = render_table(shown, arguments.dir, is_live=is_live, every_job=arguments.all, **order)
    return table + note


def _as_json(records: list[JobRecord], is_live: bool, arguments: argparse.Namespace) -> str:
    if arguments.sort:
        results = tabulate(records, arguments.dir, is_live=is_live)
        records = [row.record for row in results.sorted_by(arguments.sort, arguments.descending)]
    jobs = [{**record.as_json(), "status": shown_status(record, is_live)} for record in records]
    return json.dumps({"format": FORMAT, "live": is_live, "jobs": jobs}, indent=2) + "\n"


def _as_csv(records: list[JobRecord], is_live: bool, arguments: argparse.Namespace) -> str:
    results = tabulate([record for record in records if not record.replaced], arguments.dir, is_live=is_live)
    rows = results.sorted_by(arguments.sort, arguments.descending) if arguments.sort else results.rows
    columns, on_terminal, file = results.columns, is_terminal(sys.stdout), io.StringIO()
    lines: list[Sequence[object]] = [columns, *([row.cells.get(name) for name in columns] for row in rows)]
    csv.writer(file).writerows([_csv_cell(value, on_terminal) for value in line] for line in lines)
    return file.getvalue()


def _csv_cell(value: object, on_terminal: bool) -> str:
    cell = "" if value is None else text.cell(value)
    if isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))):
        cell = "'" + cell  # or a spreadsheet would run it as a formula
    return text.escape(cell) if on_terminal else cell
