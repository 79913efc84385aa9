"""Why jobs have failed, were retried or are stalled. Jobs with one cause and the same frames make one entry."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.rows import Results, SweepJobs
from ddp_launcher.store.record import JobRecord

_KINDS = ("stalled", "failed", "interrupted", "retried")  # in the order in which they are listed
_REPORT, _EARLIER_REPORTS = "failure.txt", "console/earlier_failures.txt"
# A frame as Python's traceback or faulthandler prints it, and the lines of source that are indented below it.
_FRAME = re.compile(r'^([ |]*)File ".*", line \d+.*\n(?:\1 +[^ \n].*\n){0,8}', re.MULTILINE)
_ALL_MESSAGES = 2_000_000  # characters, shared by all entries
_SHORTEST_MESSAGE, _LONGEST_MESSAGE = 600, 20_000


class _Problem(NamedTuple):
    kind: str
    cause: str
    report: str = ""
    file: str = ""


def collect_problems(sweep: SweepJobs) -> dict[str, Any]:
    """A report is a list of indexes into `pieces`, since thousands of reports may have the same frames."""
    examples: dict[object, _Problem] = {}
    jobs: dict[object, dict[int, None]] = defaultdict(dict)
    for number, record in enumerate(sweep.table.jobs):
        for problem in _problems_of(record, sweep.dir):
            key = problem.kind, problem.cause, tuple(frame[0] for frame in _FRAME.finditer(problem.report))
            examples.setdefault(key, problem)
            jobs[key][number] = None
    most = min(_LONGEST_MESSAGE, max(_SHORTEST_MESSAGE, _ALL_MESSAGES // max(1, len(examples))))
    pieces: dict[str, int] = {}
    entries = []
    for found, problem in sorted(examples.items(), key=lambda item: (_KINDS.index(item[1].kind), -len(jobs[item[0]]))):
        report = [pieces.setdefault(piece, len(pieces)) for piece in _pieces(problem.report, most)]
        entries.append(problem._asdict() | {"report": report, "jobs": list(jobs[found])})
    return {"entries": entries, "pieces": list(pieces)}


def not_finite(results: Results) -> list[dict[str, Any]]:
    """The results that have ended as NaN or infinite, and in which rows. Such a job is `done` like any other."""
    rows, outputs = defaultdict(list), results.outputs
    for number, row in enumerate(results.rows):
        for name in outputs:
            if isinstance(value := row.cells.get(name), float) and not math.isfinite(value):
                rows[name, "NaN" if math.isnan(value) else "infinite"].append(number)
    names = defaultdict(list)  # once the loss is NaN, so is much else
    for (name, kind), numbers in rows.items():
        names[kind, tuple(numbers)].append(name)
    return [{"names": each, "kind": kind, "jobs": numbers} for (kind, numbers), each in names.items()]


def _problems_of(record: JobRecord, sweep_dir: Path) -> Iterator[_Problem]:
    def read(name: str) -> str:
        try:
            return (sweep_dir / record.folder / name).read_text(errors="replace")
        except OSError:
            return ""

    if record.stall and record.status == JobStatus.RUNNING:
        yield _Problem("stalled", record.stall)
    # A job that waits for its retry, or that was interrupted by a signal from outside, has a failure too.
    if record.status == JobStatus.FAILED or (
        record.failure and record.status not in (JobStatus.DONE, JobStatus.SUSPECT)
    ):
        kind = "interrupted" if record.status == JobStatus.INTERRUPTED else "failed"
        yield _Problem(
            kind, record.failure or "No cause was recorded", read(_REPORT), str(Path(record.folder, _REPORT))
        )
    if causes := [attempt["failure"] for attempt in record.attempt_log[:-1] if attempt["failure"]]:
        reports = re.split(r"(?<=\n)\n", read(_EARLIER_REPORTS))  # within a report, even empty lines are indented
        for cause in reversed(causes):  # from the end, since the file may begin with reports of an earlier sweep
            report = next((each for each in reversed(reports) if f": {cause}\n" in each), "")
            if report:
                reports.remove(report)
            yield _Problem("retried", cause, report, str(Path(record.folder, _EARLIER_REPORTS)))


def _pieces(report: str, most: int) -> Iterator[str]:
    """Every frame, and the text between the frames, which loses its middle if it is longer than `most`."""
    start = 0
    for frame in [*_FRAME.finditer(report), None]:
        between = report[start : frame.start() if frame else None]
        if len(between) > most:
            left_out = f" [… {len(between) - most:,} more characters …] "
            between = between[: most // 2] + left_out + between[-most // 2 :]
        if between:
            yield between
        if frame:
            yield frame[0]
            start = frame.end()
