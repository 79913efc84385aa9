"""Wording that the table, the page and the live view share."""

import json
import re
import time
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from ddp_launcher.store.records import JobRecord

STYLES = {
    "done": "green",
    "pruned": "magenta",
    "failed": "red",
    "running": "cyan",
    "interrupted": "yellow",
    "killed": "yellow",
    "cancelled": "yellow",
    "waiting": "dim",
    "not run": "dim",
}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def shown_status(record: JobRecord, is_live: bool) -> str:
    """A record that no live sweep will update any more means something else."""
    return record.status if is_live else {"running": "killed", "waiting": "not run"}.get(record.status, record.status)


def counts(records: Sequence[JobRecord], is_live: bool) -> Text:
    found = Counter(shown_status(record, is_live) for record in records)
    parts = [Text(f"{found[status]} {status}", style) for status, style in STYLES.items() if found[status]]
    return Text(f"{len(records)} job{'s' * (len(records) != 1)}: ") + Text(", ").join(parts)


def elapsed(record: JobRecord, is_live: bool) -> float | None:
    if record.status == "running" and is_live and record.started_at:
        return max(0.0, time.time() - record.started_at)
    return record.seconds


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def shared_overrides(records: Sequence[JobRecord]) -> list[str]:
    """Those that tell no two jobs apart, and would crowd out the ones that do."""
    if len(records) < 2:
        return []
    shared = set(records[0].overrides).intersection(*(record.overrides for record in records))
    return [override for override in records[0].overrides if override in shared]


def literal(text: str, style: str = "") -> Text:
    """Users' text: no markup, and no control characters."""
    return Text(escape(text), style)


def escape(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def cell(value: object, digits: int | None = None) -> str:
    """Plain data as text. With `digits`, a float is rounded to that many significant ones."""
    if isinstance(value, float):
        return f"{value:.{digits}g}" if digits else repr(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
