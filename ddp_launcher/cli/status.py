"""`hydra-ddp status DIR`"""

import argparse
import json
import sys
from pathlib import Path

from ddp_launcher.errors import LauncherError
from ddp_launcher.report.table import render_table
from ddp_launcher.report.text import shown_status
from ddp_launcher.report.writer import write_now
from ddp_launcher.store import lock
from ddp_launcher.store import records as stored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", help="the sweep's folder (hydra.sweep.dir)")
    parser.add_argument("--json", action="store_true", help="print every job's record, for scripts")
    parser.add_argument("--all", action="store_true", help="give every job a row, however many there are")


def execute(arguments: argparse.Namespace) -> None:
    write_now(sys.stdout, _status(arguments.dir, arguments.json, arguments.all))


def _status(sweep_dir: Path, as_json: bool, every_job: bool) -> str:
    if not stored.jobs_dir(sweep_dir).is_dir():
        raise LauncherError(f"{sweep_dir} holds no sweep of hydra/launcher=ddp. Name the folder with multirun.yaml.")
    is_live = lock.is_live(sweep_dir)
    records = list(stored.read_records(sweep_dir).values())
    if not as_json:
        last_run = max((record.run for record in records), default=0)
        shown = [record for record in records if every_job or record.run == last_run]
        others = len(records) - len(shown)
        note = f"{others} more from earlier runs in this folder: add --all.\n" if others else ""
        return render_table(shown, sweep_dir, is_live=is_live, every_job=every_job) + note
    jobs = [{**record.as_json(), "status": shown_status(record, is_live)} for record in records]
    return json.dumps({"format": stored.FORMAT, "live": is_live, "jobs": jobs}, indent=2) + "\n"
