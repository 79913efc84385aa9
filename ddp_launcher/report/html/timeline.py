"""Where and when each job's last attempt ran, and how busy that kept the devices."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddp_launcher.protocol.node import METRICS_FILE
from ddp_launcher.report import text
from ddp_launcher.results.rows import elapsed
from ddp_launcher.store.records import JobRecord

_SLACK_S = 0.005  # a start and a duration come from two clocks, so a job may seem to overlap the next


class _Span(NamedTuple):
    start: float
    end: float
    row: int


def make_timeline(records: Sequence[JobRecord], sweep_dir: Path, is_live: bool) -> dict[str, Any] | None:
    spans = sorted(
        _Span(record.started_at, _end(record, record.started_at, sweep_dir, is_live), row)
        for row, record in enumerate(records)
        if record.started_at is not None
    )
    if not spans:
        return None
    first, last_start, last_end = spans[0].start, spans[-1].start, max(span.end for span in spans)
    places = _places(spans, records)
    lanes = []
    for name in sorted(places, key=_natural_order):
        tracks = _tracks(places[name])  # more than one if jobs shared the device
        bars = [
            (span.row, round(span.start - first, 3), round(span.end - span.start, 3), number)
            for number, track in enumerate(tracks)
            for span in track
        ]
        busy = _busy_share([places[name]], first, last_end)
        lanes.append({"name": name, "tracks": len(tracks), "bars": bars, "busy": busy})
    return {
        "lanes": lanes,
        "seconds": last_end - first,
        "duration": text.duration(last_end - first),
        "busy": _busy_share(list(places.values()), first, last_end),
        "busyUntilLastStart": _busy_share(list(places.values()), first, last_start),
        "hasGaps": any(record.attempts > 1 or record.run > 1 for record in records),
    }


def _end(record: JobRecord, start: float, sweep_dir: Path, is_live: bool) -> float:
    if (seconds := elapsed(record, is_live)) is not None:
        return start + seconds
    try:  # a killed job has no recorded end, but it lived until it last logged
        return max(start, (sweep_dir / record.folder / METRICS_FILE).stat().st_mtime)
    except OSError:
        return start


def _places(spans: list[_Span], records: Sequence[JobRecord]) -> dict[str, list[_Span]]:
    """The spans on each device. CPU jobs are put into numbered slots, as many as ran at once on their host."""
    places, on_cpu = defaultdict(list), defaultdict(list)
    for span in spans:
        record = records[span.row]
        for device in record.devices:
            places[f"device {device}"].append(span)
        if not record.devices:
            for host in record.hosts or [""]:
                on_cpu[host].append(span)
    for host, on_host in on_cpu.items():
        for number, track in enumerate(_tracks(on_host)):
            places[f"{host} slot {number}" if len(on_cpu) > 1 else f"slot {number}"] = track
    return places


def _tracks(spans: list[_Span]) -> list[list[_Span]]:
    """Deals the spans into as few tracks as possible, so that no two spans in a track overlap."""
    tracks: list[list[_Span]] = []
    for span in spans:
        free = next((track for track in tracks if track[-1].end <= span.start + _SLACK_S), None)
        if free is None:
            tracks.append([span])
        else:
            free.append(span)
    return tracks


def _busy_share(places: list[list[_Span]], start: float, end: float) -> float | None:
    if end <= start:
        return None
    busy_s = 0.0
    for spans in places:
        counted_until = itertools.accumulate((span.end for span in spans), max, initial=start)
        for span, counted in zip(spans, counted_until, strict=False):
            busy_s += max(0.0, min(span.end, end) - max(span.start, counted))
    return busy_s / (len(places) * (end - start))


def _natural_order(name: str) -> str:
    """Device 2 comes before device 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
