"""All that the page shows, as strict JSON. Its parts refer to a job by the index of its row in the table of jobs.

Whatever `status` decides too is decided here, by the same functions. The page's scripts only present it.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ddp_launcher.errors import LauncherError
from ddp_launcher.report import text
from ddp_launcher.report.html.answer import make_answer
from ddp_launcher.report.html.choices import make_choices
from ddp_launcher.report.html.curves import collect_curves
from ddp_launcher.report.html.paper import paper_table
from ddp_launcher.report.html.problems import collect_problems, not_finite
from ddp_launcher.report.html.scales import declared_scales
from ddp_launcher.report.html.secrets import find_secrets, hide
from ddp_launcher.report.html.tables import configs_table, jobs_table, shared_config
from ddp_launcher.report.html.timeline import make_timeline
from ddp_launcher.report.notes import other_code_note, packing_note, suspect_note
from ddp_launcher.results.means import Means, average, own_keys
from ddp_launcher.results.rows import Results, SweepJobs, tabulate


def collect(sweep_dir: Path, is_live: bool, mean_over: Sequence[str] = ()) -> dict[str, Any]:
    sweep = SweepJobs.read(sweep_dir, is_live=is_live)
    results = tabulate([sweep])
    secrets, means = find_secrets(results), _means(sweep, results, mean_over)
    job_curves, mean_curves = collect_curves(results, means.groups if means else [])
    counts = Counter(row.cells["status"] for row in results.rows)
    data = {
        "name": "/".join(sweep_dir.resolve().parts[1:][-2:]),  # Hydra's default folders are DATE/TIME
        "written": time.strftime("%Y-%m-%d %H:%M %Z"),
        "isLive": is_live,
        "counts": [(status, counts[status]) for status in text.STYLES if counts[status]],
        "superseded": len(sweep.table.superseded),
        "paper": paper_table(results, mean_over),
        "answer": make_answer(sweep, results, means),
        "choices": make_choices(results, means),
        "notFinite": not_finite(results),
        "warnings": [
            *sweep.damage,
            *(note.removeprefix("! ") for note in other_code_note(sweep, results)),
            *suspect_note(sweep.table.jobs, sweep.dir),
        ],
        "advice": packing_note(sweep),
        "jobs": jobs_table(results) | {"curves": job_curves},
        "configs": configs_table(means) | {"curves": mean_curves} if means else None,
        "sharedConfig": shared_config(results),
        "scales": list(declared_scales(sweep).items()),
        "timeline": make_timeline(sweep),
        "problems": collect_problems(sweep),
    }
    hidden: dict[str, Any] = hide(secrets, data, spared=[*results.columns, *text.STYLES])
    return hidden


def _means(sweep: SweepJobs, results: Results, mean_over: Sequence[str]) -> Means | None:
    """None if the sweep has no repeats. A search's trials have rows of means only if they were repeated too."""
    if mean_over:
        return average(results, mean_over)
    if over := own_keys(results):
        with contextlib.suppress(LauncherError):  # no job has the key
            return average(results, over, every_job=bool(sweep.info.mean_over))
    return None
