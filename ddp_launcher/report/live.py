"""The view at the bottom of a terminal while jobs run."""

import contextlib
import statistics
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.segment import Segment, Segments
from rich.text import Text

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.results.rows import as_float, elapsed, shared_overrides
from ddp_launcher.store.records import JobRecord
from ddp_launcher.system.threads import start_thread

_REFRESH_S = 1
_MOST_JOBS = 8


class LiveView:
    def __init__(
        self,
        records: Sequence[JobRecord],
        count: int,
        progress: Mapping[int, Mapping[int, str]],
        lock: Any,
        screen: Any,
    ) -> None:
        """`records` will grow by `count`, as jobs are composed or drawn."""
        self._records, self._progress, self._lock = records, progress, lock
        self._total = len(records) + count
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
        self._console.show_cursor()  # rich hides it, and it would stay hidden if the launcher were killed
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
        records = list(self._records)
        running = [record for record in records if record.status == JobStatus.RUNNING]
        shared = shared_overrides(records)
        head = text.counts(records, is_live=True)
        if (left_s := estimate_left_s(records, self._total)) is not None:
            head.append(f"; about {text.duration(left_s)} left")
        lines = [Text("─" * self._console.width, "dim"), head]
        most = max(1, min(_MOST_JOBS, (self._console.height - 6) // 3))
        for record in running[:most]:
            lines += self._rows(record, shared)
        if len(running) > most:
            lines.append(Text(f"and {len(running) - most} more running", "dim"))
        for line in lines:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*lines)

    def _rows(self, record: JobRecord, shared: list[str]) -> list[Text]:
        row = Text(f"job {record.job:<4} {text.duration(elapsed(record, is_live=True)):>7}  ")
        row += text.literal(f"devices {','.join(record.devices)}  " if record.devices else "", "cyan")
        row += text.literal(" ".join(override for override in record.overrides if override not in shared))
        metrics = (f"  {name}={as_float(value):.4g}" for name, value in record.metrics.items())
        row += text.literal("".join(metrics), "green")
        bars = dict(self._progress.get(record.job, {}))
        return [row, Text(f"  rank {min(bars)}: ", "dim") + _coloured(bars[min(bars)])] if bars else [row]


def _coloured(bar: str) -> Text:
    try:
        return Text.from_ansi(bar)
    except ValueError:  # rich cannot read one of its colour codes
        return text.literal(bar)


def estimate_left_s(records: Sequence[JobRecord], total: int) -> float | None:
    """Assumes that the remaining jobs take as long as the finished jobs did, with as many at once as now."""
    finished = [each.seconds or 0 for each in records if each.status in (JobStatus.DONE, JobStatus.PRUNED)]
    spent = [elapsed(record, is_live=True) or 0 for record in records if record.status == JobStatus.RUNNING]
    if not finished or not spent:
        return None
    typical = statistics.fmean(finished)
    remaining = [max(0.0, typical - seconds) for seconds in spent]
    waiting = sum(record.status == JobStatus.WAITING for record in records) + total - len(records)
    return max(*remaining, (sum(remaining) + waiting * typical) / len(spent))
