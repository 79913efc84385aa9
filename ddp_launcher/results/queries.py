"""What `load_results` and `rerun` ask of a folder."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.results.means import average
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.results.selection import View, choose_jobs
from ddp_launcher.store.record import JobRecord


def load_results(
    is_live: Mapping[Path, bool], *, mean_over: Sequence[str] = (), every_job: bool = False, unpickle: bool = False
) -> list[dict[str, Any]]:
    """`is_live` says of each folder whether its sweep is running."""
    if not is_live:
        raise LauncherError("load_results got an empty list. Name at least one sweep's folder.")
    folders = {each.resolve(): each for each in is_live}.values()  # a folder that is named twice counts once
    sweeps = [SweepJobs.read(each, is_live=is_live[each]) for each in folders]
    results = tabulate(sweeps, with_superseded=every_job, unpickle=unpickle)
    for note in (note for sweep in sweeps for note in sweep.damage):
        warnings.warn(note, stacklevel=3)  # the caller of `ddp_launcher.load_results`
    if mean_over:
        means = average(results, mean_over, every_job=every_job)
        columns, rows = means.columns, [group.cells for group in means.groups]
    else:
        columns, rows = results.columns, [row.cells for row in results.rows]
    return [{name: cells.get(name) for name in columns} for cells in rows]


def matching_records(sweep: SweepJobs, conditions: Sequence[str]) -> list[JobRecord]:
    """The jobs of the folder's table for which each KEY=VALUE holds."""
    return [row.record for row in choose_jobs(tabulate([sweep]), View(where=conditions))]
