"""`hydra-ddp status --watch DIR`: the live view, fed from the sweep's folder. It only reads."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.backends import queue
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.live import LiveView
from ddp_launcher.report.writer import can_redraw
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.record_cache import RecordCache
from ddp_launcher.store.table import of_last_run

_READ_EVERY_S = 1
_PAUSE_PER_READ_S = 20  # a large sweep on a slow disk is read less often
_FIRST_QUEUE_PAUSE_S = 2.0  # between two calls of squeue; it grows with each call
_LONGEST_PAUSE_S = 30
_PLAIN_VIEW_EVERY_S = 60
_PLAIN_SIZE = 200, 200  # columns and lines


def watch(sweep_dir: Path) -> None:
    """Returns when the sweep has ended, or its launcher is gone."""
    sweep, news, lock = WatchedSweep(sweep_dir), News(), threading.RLock()
    view = LiveView(sweep.records, None, {}, lock, sys.stdout)
    plain = None if can_redraw(sys.stdout) else PlainView(view)
    is_live = sweep.refresh(time.monotonic())
    with view.shown() if is_live and not plain else contextlib.nullcontext():
        while is_live:
            view.footer, failures = sweep.queue_line, news.take(sweep.records)
            if plain:
                print(failures + plain.take(sweep.records, time.monotonic()), end="", flush=True)
            elif failures:
                with lock:
                    view.print(failures)
            time.sleep(sweep.pause_s)
            is_live = sweep.refresh(time.monotonic())


class WatchedSweep:
    def __init__(self, sweep_dir: Path) -> None:
        self.records: list[JobRecord] = []  # of the latest run; always this same list
        self.queue_line = ""  # empty unless the sweep is in a scheduler's queue
        self.pause_s: float = _READ_EVERY_S
        self._dir, self._cache = sweep_dir, RecordCache(sweep_dir)
        self._ask_at, self._queue_pause_s = -math.inf, _FIRST_QUEUE_PAUSE_S

    def refresh(self, now: float) -> bool:
        """False once the sweep is neither running nor queued."""
        had_work, started = self._has_work(), time.monotonic()
        self.records[:] = of_last_run(self._cache.read())
        if had_work:  # the first read parses every file, so it says nothing about the later ones
            self.pause_s = min(max(_READ_EVERY_S, _PAUSE_PER_READ_S * (time.monotonic() - started)), _LONGEST_PAUSE_S)
        if had_work and not self._has_work():  # the sweep is about to end
            self._ask_at, self._queue_pause_s = now, _FIRST_QUEUE_PAUSE_S
        if now < self._ask_at:
            return True
        state = queue.SweepState(self._dir)
        self.queue_line = state.describe(self.records)
        if self.queue_line:
            self._ask_at = now + self._queue_pause_s
            self._queue_pause_s = min(1.5 * self._queue_pause_s, _LONGEST_PAUSE_S)
        return state.is_live or bool(state.problem)  # a busy scheduler answers again later

    def _has_work(self) -> bool:
        return any(record.status in (JobStatus.WAITING, JobStatus.RUNNING) for record in self.records)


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
