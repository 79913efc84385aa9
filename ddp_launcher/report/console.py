"""The launcher's stdout and stderr, shared by its log, the ranks' lines and the live view."""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddp_launcher.protocol import Output, Progress
from ddp_launcher.store.records import JobRecord

if TYPE_CHECKING:
    from ddp_launcher.report.live import LiveView

_PLAIN_PROGRESS_EVERY_S = 5


class Console:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._live: LiveView | None = None
        self._progress: dict[int, dict[int, str]] = {}  # job -> rank -> its bar
        self._next_bar: dict[tuple[int, int], float] = {}  # when a rank's bar may be printed as a line again

    def write(self, text: str, *, is_stderr: bool = False) -> None:
        """Never raises: a sweep outlives its console, and everything is in files too."""
        stream = sys.stderr if is_stderr else sys.stdout
        if stream is None:
            return
        encoding = getattr(stream, "encoding", None) or "utf-8"
        if not text.isascii():
            text = text.encode(encoding, "replace").decode(encoding)
        with self._lock:
            try:
                if self._live and stream.isatty():
                    self._live.print(text)
                else:
                    stream.write(text)
                    stream.flush()
            except (OSError, ValueError):
                _discard(stream)

    def show_rank(self, event: Output | Progress) -> None:
        prefix, key = f"[job {event.job} rank {event.rank}] ", (event.job, event.rank)
        if isinstance(event, Output):
            if event.is_stderr:
                self._progress.get(event.job, {}).pop(event.rank, None)
            self.write(prefix + event.text[:-1].replace("\n", "\n" + prefix) + "\n", is_stderr=event.is_stderr)
        elif self._live:
            self._progress.setdefault(event.job, {})[event.rank] = event.text
        elif (now := time.monotonic()) >= self._next_bar.get(key, 0):
            self._next_bar = {other: due for other, due in self._next_bar.items() if due > now}
            self._next_bar[key] = now + _PLAIN_PROGRESS_EVERY_S
            self.write(f"{prefix}{event.text}\n", is_stderr=True)

    def forget_progress(self, job: int) -> None:
        self._progress.pop(job, None)

    @contextlib.contextmanager
    def taking_log_lines(self) -> Iterator[None]:
        """Hydra's handler holds the stream itself, and would write across the live view."""
        handlers: list[Any] = [h for h in logging.getLogger().handlers if isinstance(h, logging.StreamHandler)]
        before = {h: h.stream for h in handlers if h.stream in (sys.stdout, sys.stderr)}
        for handler, stream in before.items():
            handler.stream = _LogStream(self, is_stderr=stream is sys.stderr)
        try:
            yield
        finally:
            for handler, stream in before.items():
                handler.stream = stream

    @contextlib.contextmanager
    def showing(self, records: Sequence[JobRecord], progress: str) -> Iterator[None]:
        if progress == "plain" or not is_terminal() or os.environ.get("TERM") == "dumb":
            yield
            return
        from ddp_launcher.report.live import LiveView

        view = LiveView(records, self._progress, self._lock)
        with view.shown():
            self._live = view
            try:
                yield
            finally:
                with self._lock:
                    self._live = None

    def summary(self, records: Sequence[JobRecord], sweep_dir: Path) -> None:
        if records:
            from ddp_launcher.report.table import render_table

            self.write(render_table(records, sweep_dir, is_live=False))


class _LogStream:
    def __init__(self, console: Console, is_stderr: bool) -> None:
        self._console, self._is_stderr = console, is_stderr

    def write(self, text: str) -> None:
        self._console.write(text, is_stderr=self._is_stderr)

    def flush(self) -> None:
        """Each write is flushed."""

    def isatty(self) -> bool:
        """Colouring formatters ask."""
        return is_terminal()


def is_terminal() -> bool:
    return sys.stdout is not None and not sys.stdout.closed and sys.stdout.isatty()


def _discard(stream: Any) -> None:
    """Or Python's last flush would fail too, and change the exit code."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
