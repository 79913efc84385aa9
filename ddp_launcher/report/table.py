"""The table of a sweep's jobs."""

import itertools
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ddp_launcher.report import text
from ddp_launcher.report.console import is_terminal
from ddp_launcher.store.records import JobRecord

_MOST_ROWS = 30
_PIPE_WIDTH = 200
_URGENCY = {"failed": 0, "running": 1, "interrupted": 2, "done": 3, "pruned": 4, "cancelled": 5, "waiting": 6}


def render_table(records: Sequence[JobRecord], sweep_dir: Path, *, is_live: bool, every_job: bool = False) -> str:
    on_terminal = is_terminal(sys.stdout)
    console = Console(force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH, highlight=False)
    shown = records if every_job else sorted(records, key=lambda record: _URGENCY[record.status])[:_MOST_ROWS]
    shared = text.shared_overrides(records)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("job", justify="right")
    table.add_column("overrides", overflow="fold")
    has_folders = any(record.folder not in (str(record.job), ".") for record in shown)
    if has_folders:
        table.add_column("folder", overflow="fold")
    table.add_column("status", no_wrap=True)
    table.add_column("time", justify="right", no_wrap=True)
    table.add_column("value", overflow="fold")
    for record in sorted(shown, key=lambda record: record.job):
        status = text.shown_status(record, is_live)
        outcome = {"done": record.value_text, "failed": record.failure}.get(record.status) or ""
        table.add_row(
            str(record.job),
            text.literal(" ".join(override for override in record.overrides if override not in shared)),
            *[text.literal(record.folder)] * has_folders,
            text.literal(status, text.STYLES[status]),
            text.duration(text.elapsed(record, is_live)),
            text.literal(outcome if len(outcome) <= 120 else outcome[:117] + "..."),
        )
    notes = [f"In all jobs: {' '.join(shared)}"] if shared else []
    if failed := [record.job for record in records if record.status == "failed"]:
        notes.append(f"Failed: {_ranges(failed)}. See failure.txt in each job's folder.")
    if len(shown) < len(records):
        command = f"hydra-ddp status --all {shlex.quote(str(sweep_dir))}"
        notes.append(f"{len(records) - len(shown)} more: {command}")
    with console.capture() as capture:
        console.print(table)
        for line in (text.counts(records, is_live), *map(text.literal, notes)):
            console.print(line, soft_wrap=True)
    return "".join(line.rstrip() + "\n" for line in capture.get().splitlines())


def _ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] is `1-3, 7`."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)
