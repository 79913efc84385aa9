"""Wording that the table, the page and the live view share."""

import json
import re
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.results.rows import KILLED, NOT_RUN, shown_status
from ddp_launcher.store.record import JobRecord

# The colour of each status that is shown, in the order in which they are counted.
STYLES: dict[str, str] = {
    JobStatus.DONE: "green",
    JobStatus.SUSPECT: "bold yellow",
    JobStatus.PRUNED: "magenta",
    JobStatus.FAILED: "red",
    JobStatus.RUNNING: "cyan",
    JobStatus.INTERRUPTED: "yellow",
    KILLED: "yellow",
    JobStatus.CANCELLED: "yellow",
    JobStatus.WAITING: "dim",
    NOT_RUN: "dim",
}
STALL_STYLE = "bold yellow"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def counts(records: Sequence[JobRecord], is_live: bool) -> Text:
    return count_statuses([(shown_status(record, is_live), record) for record in records])


def count_statuses(jobs: Sequence[tuple[str, JobRecord]]) -> Text:
    """Takes each job's status as it is shown, and its record."""
    found = Counter(status for status, _ in jobs)
    parts = {status: Text(f"{found[status]} {status}", style) for status, style in STYLES.items() if found[status]}
    if stalled := sum(status == JobStatus.RUNNING and bool(record.stall) for status, record in jobs):
        parts[JobStatus.RUNNING].append(f" ({stalled} stalled)", STALL_STYLE)
    return Text(f"{len(jobs)} job{'s' * (len(jobs) != 1)}{': ' * bool(parts)}") + Text(", ").join(parts.values())


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def ago(seconds: float) -> str:
    return f"{seconds:.0f}s ago" if seconds < 60 else f"{duration(seconds)} ago"


def size(megabytes: float) -> str:
    return f"{megabytes:.0f} MB" if megabytes < 1024 else f"{megabytes / 1024:.1f} GB"


def literal(text: str, style: str = "") -> Text:
    """The user's text as it is: rich reads no markup in it, and control characters are escaped."""
    return Text(escape(text), style)


def escape(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def cell(value: object, digits: int | None = None) -> str:
    """Plain data as text. With `digits`, a float is rounded to that many significant digits."""
    if isinstance(value, float):
        return f"{value:.{digits}g}" if digits else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def csv_cell(value: object, on_terminal: bool) -> str:
    written = "" if value is None else cell(value)
    if isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r"))):
        written = "'" + written  # or a spreadsheet would run it as a formula
    return escape(written) if on_terminal else written
