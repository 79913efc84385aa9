"""Where and when each attempt ran, and how busy that kept the devices.

A sweep may have had several launchers: one for each resume, and one for each Slurm allocation. A device counts as idle
only between the first start and the last end of a launcher that had it. Pauses between launchers are cut out.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.results.rows import KILLED, SweepJobs, elapsed
from ddp_launcher.results.selection import natural_order
from ddp_launcher.store.record import JobRecord, LoggedAttempt

Interval = tuple[float, float]

_MOST_UNUSED_LANES = 16
_SLACK_S = 0.005  # a start and a duration come from two clocks, so an attempt may seem to overlap the next


class _Span(NamedTuple):
    start: float
    end: float
    attempt: LoggedAttempt
    facts: dict[str, Any]  # for its label on the page


class _Place(NamedTuple):
    """A device, or a slot for a CPU job."""

    spans: list[_Span]
    launchers: set[float | None]  # those that could have used it, by their start


def make_timeline(sweep: SweepJobs) -> dict[str, Any] | None:
    spans = [span for row, record in enumerate(sweep.table.jobs) for span in _spans(record, row, sweep)]
    if not spans:
        return None
    # Jobs that a later run has superseded held devices too, beside jobs that are still in the table.
    launchers = {span.attempt["launched_at"] for span in spans} - {None}
    superseded = (span for record in sweep.table.superseded for span in _spans(record, None, sweep))
    spans += [span for span in superseded if span.attempt["launched_at"] in launchers]
    spans = sorted(_until_launchers_end(spans), key=lambda span: (span.start, span.end))

    by_launcher = _by_launcher(spans)
    whole = {key: (own[0].start, max(span.end for span in own)) for key, own in by_launcher.items()}
    until_last_start = {key: (own[0].start, own[-1].start) for key, own in by_launcher.items()}
    periods = _merge(whole.values())

    def on_axis(time: float) -> float:
        return round(_overlap(periods, [(periods[0][0], time)]), 3)

    places, lanes = _places(spans), []
    index = {id(span): number for number, span in enumerate(spans)}
    names = sorted(places, key=natural_order)
    left_out = set([name for name in names if not places[name].spans][_MOST_UNUSED_LANES:])
    for name in (name for name in names if name not in left_out):
        # Several if jobs shared it.
        tracks = [[index[id(span)] for span in track] for track in _tracks(places[name].spans)]
        lanes.append({"name": name, "tracks": tracks, "busy": _busy_share([places[name]], whole)})
    pauses = itertools.pairwise(periods)
    return {
        "attempts": [span.facts | {"start": on_axis(span.start)} for span in spans],
        "lanes": lanes,
        "moreUnused": len(left_out),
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


def _until_launchers_end(spans: list[_Span]) -> Iterator[_Span]:
    """An attempt whose end was never recorded ran for as long as its launcher is known to have run."""
    ends = {span.attempt["launched_at"]: span.end for span in sorted(spans, key=lambda span: span.end)}
    for span in spans:
        if span.facts["status"] == KILLED and (launcher := span.attempt["launched_at"]) is not None:
            facts = span.facts | {"seconds": round(ends[launcher] - span.start, 3)}
            yield span._replace(end=ends[launcher], facts=facts)
        else:
            yield span


def _lacks_history(record: JobRecord) -> bool:
    """An earlier release recorded neither earlier attempts nor the pause before a resume."""
    log = record.attempt_log
    return len(log) < record.attempts or (record.run > 1 and any(each["launched_at"] is None for each in log))


def _places(spans: list[_Span]) -> dict[str, _Place]:
    places: dict[str, _Place] = defaultdict(lambda: _Place([], set()))
    for name, launcher, own in (*_on_devices(spans), *_in_slots([s for s in spans if not s.attempt["devices"]])):
        places[name].spans.extend(own)
        places[name].launchers.add(launcher)
    return {
        name: place._replace(spans=sorted(place.spans, key=lambda span: span[:2])) for name, place in places.items()
    }


def _on_devices(spans: list[_Span]) -> Iterator[tuple[str, float | None, list[_Span]]]:
    for span in spans:
        launcher = span.attempt["launched_at"]
        yield from ((f"device {device}", launcher, [span]) for device in span.attempt["devices"])
        yield from ((f"device {device}", launcher, []) for device in span.attempt.get("free_devices", ()))


def _in_slots(spans: list[_Span]) -> Iterator[tuple[str, float | None, list[_Span]]]:
    """A launcher has as many slots as it ran CPU jobs at once on each host, and more if `n_jobs` allowed more."""
    has_hosts = len({host for span in spans for host in span.attempt["hosts"]}) > 1
    taken: Counter[str] = Counter()  # by host, the slots of the launchers that ran at the same time as this one
    busy_until = 0.0
    for launcher, own in _by_launcher(spans).items():
        if own[0].start + _SLACK_S >= busy_until:
            taken.clear()
        busy_until = max(busy_until, *(span.end for span in own))
        on_host = defaultdict(list)
        for span in own:
            for host in span.attempt["hosts"] if has_hosts and span.attempt["hosts"] else [""]:
                on_host[host].append(span)
        slots = [(host, track) for host, each in on_host.items() for track in _tracks(each)]
        slots += [("", [])] * (max(span.attempt.get("n_jobs") or 0 for span in own) - len(_tracks(own)))
        for host, track in slots:
            yield f"{host or 'spare' * has_hosts} slot {taken[host]}".strip(), launcher, track
            taken[host] += 1


def _by_launcher(spans: list[_Span]) -> dict[float | None, list[_Span]]:
    grouped = defaultdict(list)
    for span in spans:
        grouped[span.attempt["launched_at"]].append(span)
    return grouped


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


def _busy_share(places: Iterable[_Place], period_of_launcher: dict[float | None, Interval]) -> float | None:
    busy_s = available_s = 0.0
    for spans, launchers in places:
        available = _merge(period_of_launcher[launcher] for launcher in launchers)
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
