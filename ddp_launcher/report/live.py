"""The view at the bottom of a terminal while jobs run: the launcher's own, and that of `status --watch`."""

import contextlib
import statistics
import textwrap
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segment, Segments
from rich.text import Text

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.results.rows import as_float, elapsed, seconds_since_progress, shared_overrides
from ddp_launcher.store.record import JobRecord
from ddp_launcher.system.shortening import JobLabels
from ddp_launcher.system.threads import start_thread

_REFRESH_S = 1
_MOST_JOBS = 8
_FREE_LINES = 6  # of the terminal, for the view's head and for the output above it
_ROOM_FOR_METRICS = 24  # a job's label is shortened to leave this many columns
_QUIET_S = 10  # from then on, a job's line says when it last showed progress
_INDENT = "  "


class LiveView:
    def __init__(
        self,
        records: Sequence[JobRecord],
        count: int | None,
        progress: Mapping[int, Mapping[int, str]],
        lock: Any,
        screen: Any,
    ) -> None:
        """`records` will grow by `count`, as jobs are composed or drawn. Only the launcher knows that number.

        `progress` has the ranks' progress bars, by job and rank.
        """
        self.footer = ""
        self._records, self._progress, self._lock = records, progress, lock
        self._total = None if count is None else len(records) + count
        self._labels, self._labelled = JobLabels((), ()), 0
        self._console = Console(file=screen, highlight=False)
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        over = threading.Event()

        def keep_fresh() -> None:
            wait_s = 0.1
            while not over.wait(wait_s):
                view, wait_s = self.render(), _REFRESH_S
                with self._lock:
                    self._live.update(view, refresh=True)

        self._live.start()
        self._console.show_cursor()  # rich hides it, and it would stay hidden if this process were killed
        thread = start_thread(keep_fresh)
        try:
            yield
        finally:
            over.set()
            thread.join()
            with self._lock:
                self._live.stop()

    def print(self, lines: str) -> None:
        """Prints above the view. As a raw segment, the text skips rich's slow wrapping and styling."""
        self._console.print(Segments([Segment(lines)]), end="", crop=False)

    def render(self) -> Group:
        width, height = self._console.size
        lines = [Text("─" * width, "dim"), *self.lines(width, height)]
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)

    def lines(self, width: int, height: int) -> list[Text]:
        records = list(self._records)
        if len(records) != self._labelled:
            overrides = (override for record in records for override in record.overrides)
            self._labels, self._labelled = JobLabels(overrides, shared_overrides(records)), len(records)
        head = text.counts(records, is_live=True)
        if (left_s := estimate_left_s(records, self._total)) is not None:
            head.append(f"; about {text.duration(left_s)} left")
        running = [record for record in records if record.status == JobStatus.RUNNING]
        running.sort(key=lambda record: not record.stall)
        lines: list[Text] = []
        for shown, record in enumerate(running):
            more = self._lines_of(record, width)
            if shown == _MOST_JOBS or (shown and len(lines) + len(more) > (height - _FREE_LINES) * 2 // 3):
                lines.append(Text(f"and {len(running) - shown} more running", "dim"))
                break
            lines += more
        return [head, *lines, *map(text.literal, self.footer.splitlines())]

    def _lines_of(self, record: JobRecord, width: int) -> list[Text]:
        """A line that is too long loses its end, so its parts come in the order of their importance."""
        start = f"job {record.job:<4} {text.duration(elapsed(record, is_live=True)):>7}  "
        label = text.escape(self._labels.fit(record.overrides, max(20, width - len(start) - _ROOM_FOR_METRICS)))
        # Swept keys are never cut off. One column stays free for the ellipsis.
        wrapped = textwrap.wrap(
            label, max(20, width - 1), initial_indent=start, subsequent_indent=_INDENT, break_on_hyphens=False
        )
        lines = [Text(line) for line in wrapped or [start.rstrip()]]
        figures = _figures(record)
        if width - lines[-1].cell_len < min(figures.cell_len, _ROOM_FOR_METRICS):
            lines.append(figures)
        else:
            lines[-1] += figures
        if record.stall:
            lines.append(text.literal(f"{_INDENT}stalled: {record.stall}", text.STALL_STYLE))
        if bars := dict(self._progress.get(record.job, {})):
            lines.append(Text(f"{_INDENT}rank {min(bars)}: ", "dim") + _coloured(bars[min(bars)]))
        return lines


def _figures(record: JobRecord) -> Text:
    figures = Text("" if record.step is None else f"  step {record.step}")
    if (quiet_s := seconds_since_progress(record) or 0) >= _QUIET_S:
        figures.append(f"  progress {text.ago(quiet_s)}", "yellow")
    metrics = (f"  {name}={as_float(value):.4g}" for name, value in record.metrics.items())
    figures += text.literal("".join(metrics), "green")
    return figures + text.literal(f"  devices {','.join(record.devices)}" if record.devices else "", "cyan")


def _coloured(bar: str) -> Text:
    try:
        return Text.from_ansi(bar)
    except ValueError:  # rich cannot read one of its colour codes
        return text.literal(bar)


def estimate_left_s(records: Sequence[JobRecord], total: int | None) -> float | None:
    """Assumes that the remaining jobs take as long as the finished jobs did, with as many at once as now.

    Without a `total`, nothing is known of a search, whose later trials have no records yet.
    """
    finished = [each.seconds or 0 for each in records if each.status in (JobStatus.DONE, JobStatus.PRUNED)]
    spent = [elapsed(record, is_live=True) or 0 for record in records if record.status == JobStatus.RUNNING]
    if not finished or not spent or (total is None and any(record.trial for record in records)):
        return None
    typical = statistics.fmean(finished)
    remaining = [max(0.0, typical - seconds) for seconds in spent]
    waiting = sum(record.status == JobStatus.WAITING for record in records) + (total or len(records)) - len(records)
    return max(*remaining, (sum(remaining) + waiting * typical) / len(spent))
