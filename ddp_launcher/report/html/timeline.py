"""Where and when each attempt ran, and how busy that kept the devices.

A sweep may have had several launchers: one for each resume, and one for each Slurm allocation. A device counts as idle
only between the first start and the last end of a launcher that used it. Pauses between launchers are cut out.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.results.rows import KILLED, SweepJobs, elapsed
from ddp_launcher.store.record import JobRecord, LoggedAttempt

Interval = tuple[float, float]

_SLACK_S = 0.005  # a start and a duration come from two clocks, so an attempt may seem to overlap the next


class _Span(NamedTuple):
    start: float
    end: float
    attempt: LoggedAttempt
    facts: dict[str, Any]  # for its label on the page


def make_timeline(sweep: SweepJobs) -> dict[str, Any] | None:
    spans = [span for row, record in enumerate(sweep.table.jobs) for span in _spans(record, row, sweep)]
    if not spans:
        return None
    # Jobs that a later run has superseded held devices too, beside jobs that are still in the table.
    launchers = {span.attempt["launched_at"] for span in spans} - {None}
    superseded = (span for record in sweep.table.superseded for span in _spans(record, None, sweep))
    spans += [span for span in superseded if span.attempt["launched_at"] in launchers]
    spans.sort(key=lambda span: (span.start, span.end))

    by_launcher = defaultdict(list)
    for span in spans:
        by_launcher[span.attempt["launched_at"]].append(span)
    whole = {key: (own[0].start, max(span.end for span in own)) for key, own in by_launcher.items()}
    until_last_start = {key: (own[0].start, own[-1].start) for key, own in by_launcher.items()}
    periods = _merge(whole.values())

    def on_axis(time: float) -> float:
        return round(_overlap(periods, [(periods[0][0], time)]), 3)

    places, lanes = _places(spans), []
    index = {id(span): number for number, span in enumerate(spans)}
    for name in sorted(places, key=_natural_order):
        tracks = [[index[id(span)] for span in track] for track in _tracks(places[name])]  # several if jobs shared it
        lanes.append({"name": name, "tracks": tracks, "busy": _busy_share([places[name]], whole)})
    pauses = itertools.pairwise(periods)
    return {
        "attempts": [span.facts | {"start": on_axis(span.start)} for span in spans],
        "lanes": lanes,
        "pauses": [(on_axis(start), text.duration(start - end)) for (_, end), (start, _) in pauses],
        "seconds": (seconds := on_axis(periods[-1][1])),
        "duration": text.duration(seconds),
        "busy": _busy_share(places.values(), whole),
        "busyUntilLastStart": _busy_share(places.values(), until_last_start),
        "isIncomplete": any(map(_lacks_history, sweep.table.jobs)),
    }


def _spans(record: JobRecord, row: int | None, sweep: SweepJobs) -> Iterator[_Span]:
    log = record.attempt_log
    for number, attempt in enumerate(log, 1 + record.attempts - len(log)):
        start, seconds, status = attempt["started_at"], attempt["seconds"], attempt["status"]
        is_last = attempt is log[-1]
        if status == JobStatus.RUNNING and is_last and sweep.is_live and record.status == JobStatus.RUNNING:
            seconds = elapsed(record, is_live=True)
        elif status == JobStatus.RUNNING:
            status = KILLED
            if seconds is None and is_last:
                seconds = _last_sign_of_life(record, sweep) - start
        seconds = round(max(0.0, seconds or 0.0), 3)
        facts = {"row": row, "number": number, "of": record.attempts, "seconds": seconds, "status": status}
        yield _Span(start, start + seconds, attempt, facts | {"failure": attempt["failure"]})


def _last_sign_of_life(record: JobRecord, sweep: SweepJobs) -> float:
    """A killed job has no recorded end, and in an earlier release's record no `progress_at` either."""
    try:
        return record.progress_at or record.metrics_file(sweep.dir).stat().st_mtime
    except OSError:
        return 0


def _lacks_history(record: JobRecord) -> bool:
    """An earlier release recorded neither earlier attempts nor the pause before a resume."""
    log = record.attempt_log
    return len(log) < record.attempts or (record.run > 1 and any(each["launched_at"] is None for each in log))


def _places(spans: list[_Span]) -> dict[str, list[_Span]]:
    """The spans on each device. CPU jobs are put into numbered slots, as many as ran at once on their host."""
    places, on_cpu = defaultdict(list), defaultdict(list)
    for span in spans:
        for device in span.attempt["devices"]:
            places[f"device {device}"].append(span)
        if not span.attempt["devices"]:
            for host in span.attempt["hosts"] or [""]:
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


def _busy_share(places: Iterable[list[_Span]], period_of_launcher: dict[float | None, Interval]) -> float | None:
    busy_s = available_s = 0.0
    for spans in places:
        available = _merge({period_of_launcher[span.attempt["launched_at"]] for span in spans})
        available_s += sum(end - start for start, end in available)
        busy_s += _overlap(_merge((span.start, span.end) for span in spans), available)
    return busy_s / available_s if available_s else None


def _merge(intervals: Iterable[Interval]) -> list[Interval]:
    """The same stretches of time, in order and without overlaps."""
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _overlap(some: list[Interval], others: list[Interval]) -> float:
    """The seconds that two merged lists have in common."""
    return sum(max(0.0, min(a[1], b[1]) - max(a[0], b[0])) for a in some for b in others)


def _natural_order(name: str) -> str:
    """Device 2 comes before device 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(10), name)
