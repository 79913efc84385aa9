"""`hydra-ddp status --watch DIR`: the live view, fed from the sweep's folder. It only reads."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.live import LiveView
from ddp_launcher.report.writer import can_redraw
from ddp_launcher.store.record_cache import RecordCache
from ddp_launcher.store.records import JobRecord, current_jobs

_READ_EVERY_S = 1
_PAUSE_PER_READ_S = 20  # a large sweep on a slow disk is read less often
_FIRST_QUEUE_PAUSE_S, _LONGEST_QUEUE_PAUSE_S = 2, 30  # between two calls of squeue
_PLAIN_VIEW_EVERY_S = 60
_PLAIN_SIZE = 200, 200  # columns and lines


def watch(sweep_dir: Path) -> None:
    """Returns when the sweep has ended, or its launcher is gone."""
    records: list[JobRecord] = []
    view, news = LiveView(records, None, {}, lock := threading.RLock(), sys.stdout), News()
    if can_redraw(sys.stdout):
        with contextlib.ExitStack() as shown:
            for count, _ in enumerate(_follow(sweep_dir, records, view)):
                if count == 0:
                    shown.enter_context(view.shown())
                if lines := news.take(records):
                    with lock:
                        view.print(lines)
    else:
        plain = PlainView(view)
        for _ in _follow(sweep_dir, records, view):
            print(news.take(records) + plain.take(records, time.monotonic()), end="", flush=True)


def _follow(sweep_dir: Path, records: list[JobRecord], view: LiveView) -> Iterator[None]:
    """Brings `records` and the view's footer up to date, and yields, for as long as the sweep lives."""
    cache, ask_at, queue_pause_s = RecordCache(sweep_dir), 0.0, _FIRST_QUEUE_PAUSE_S
    while True:
        started = time.monotonic()
        had_work, records[:] = _has_work(records), current_jobs(cache.read())
        pause_s = max(_READ_EVERY_S, _PAUSE_PER_READ_S * (time.monotonic() - started) if had_work else 0)
        if had_work and not _has_work(records):  # the sweep is about to end
            ask_at, queue_pause_s = 0, _FIRST_QUEUE_PAUSE_S
        if started >= ask_at:
            state = queue.SweepState(sweep_dir)
            if not (state.is_live or state.problem):
                return
            view.footer = state.describe(records)
            if view.footer:  # only a sweep in a queue has one
                ask_at, queue_pause_s = started + queue_pause_s, min(queue_pause_s * 3 // 2, _LONGEST_QUEUE_PAUSE_S)
        yield
        time.sleep(pause_s)


def _has_work(records: Sequence[JobRecord]) -> bool:
    return any(record.status in (JobStatus.WAITING, JobStatus.RUNNING) for record in records)


class News:
    """A line for each job that fails while we watch."""

    def __init__(self) -> None:
        self._failed: set[int] | None = None

    def take(self, records: Sequence[JobRecord]) -> str:
        failed = {record.job: record.failure for record in records if record.status == JobStatus.FAILED}
        known, self._failed = failed.keys() if self._failed is None else self._failed, set(failed)
        return "".join(text.escape(f"Job {job} failed: {failed[job]}") + "\n" for job in failed if job not in known)


class PlainView:
    """For a pipe or a file: the counts when they change, and all of the view when a stall does, or once a minute."""

    def __init__(self, view: LiveView) -> None:
        self._view, self._whole_at = view, -math.inf
        self._counts = ""
        self._marks: object = None

    def take(self, records: Sequence[JobRecord], now: float) -> str:
        counts = text.counts(records, is_live=True).plain
        marks = self._view.footer, [each.job for each in records if each.stall and each.status == JobStatus.RUNNING]
        lines = [counts] * (counts != self._counts)
        if marks != self._marks or now >= self._whole_at + _PLAIN_VIEW_EVERY_S:
            lines, self._whole_at = [line.plain for line in self._view.lines(*_PLAIN_SIZE)], now
        self._counts, self._marks = counts, marks
        return "".join(f"{line}\n" for line in lines)
