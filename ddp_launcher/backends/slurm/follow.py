"""Watching a submitted sweep from the login node. Its progress is read from the folder, and Slurm is seldom asked."""

import contextlib
import logging
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ddp_launcher.backends.slurm import commands
from ddp_launcher.backends.slurm.submission import Submission, files_of, is_cancelled
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.report import text
from ddp_launcher.report.commands import how_to_reach
from ddp_launcher.report.table import render_table
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored, read_sweep
from ddp_launcher.system import process

log = logging.getLogger(__name__)

_LONGEST_PAUSE_S = 60  # between two calls of squeue
_LOG_LINES = 20
_MOST_LOGS = 3


class _Updates:
    """Logs a topic's line only when it has changed."""

    def __init__(self) -> None:
        self._said: dict[object, str] = {}

    def say(self, topic: object, line: str) -> None:
        if self._said.get(topic) != line:
            self._said[topic] = line
            log.info(line)

    def say_failures(self, records: list[JobRecord]) -> None:
        for record in records:
            if record.status is JobStatus.FAILED and record.failure:
                self.say(record.job, text.escape(f"Job {record.job} failed: {record.failure}"))


def follow(submission: Submission, first_run: int) -> int:
    """Waits for the sweep's end, and returns its exit code."""

    def leave(signum: int, _frame: object) -> None:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(f"\nThe sweep goes on in Slurm. {how_to_reach(submission.dir)}", file=sys.stderr)
        raise SystemExit(128 + signum)

    for signum in process.STOP_SIGNALS:
        if signum != signal.SIGHUP or signal.getsignal(signum) != signal.SIG_IGN:  # nohup
            signal.signal(signum, leave)
    updates = _Updates()
    _wait(submission, first_run, updates)
    for folder in (files_of(submission.dir), jobs_dir(submission.dir)):
        with contextlib.suppress(OSError):  # creating a file makes NFS drop its cached listing of the folder
            tempfile.NamedTemporaryFile(dir=folder).close()
    records = _records(submission.dir, first_run)
    updates.say_failures(records)  # of the jobs that ended last
    if any(record.attempts for record in records):
        print(render_table(read_sweep(submission.dir), submission.dir, is_live=False), end="")
    if is_cancelled(submission.dir):
        log.warning("The sweep was cancelled.")
        return 128 + signal.SIGTERM
    print(describe_bad_ends(submission, records), end="", file=sys.stderr)
    codes = submission.exit_codes()
    return max(codes.get(index, 1) for index in range(submission.allocations))


def describe_queue(submission: Submission, entries: list[commands.QueueEntry]) -> str:
    states = Counter(entry.state.lower() + (f" ({entry.reason})" if entry.reason else "") for entry in entries)
    parts = [f"{count} {state}" if submission.allocations > 1 else state for state, count in states.items()]
    return text.escape(f"Slurm job {submission.job_id}: {', '.join(parts)}")


def describe_bad_ends(submission: Submission, records: Sequence[JobRecord]) -> str:
    """The end of each failed allocation's log, unless failed jobs explain it. All allocations must have ended."""
    statuses = {record.status for record in records}
    if JobStatus.FAILED in statuses and statuses.isdisjoint(
        {JobStatus.WAITING, JobStatus.RUNNING, JobStatus.INTERRUPTED}
    ):
        return ""
    codes, lines = submission.exit_codes(), []
    for index in [index for index in range(submission.allocations) if codes.get(index) != 0][:_MOST_LOGS]:
        how = f"exited with code {codes[index]}" if index in codes else "ended before its sweep did"
        try:
            with submission.log(index).open("rb") as file:
                file.seek(max(0, submission.log(index).stat().st_size - (1 << 16)))
                tail = file.read().decode(errors="replace").splitlines()[-_LOG_LINES:]
        except OSError:
            lines.append(f"An allocation {how}, and left no log. Do the nodes see {submission.dir}?")
        else:
            lines += [f"An allocation {how}. {submission.log(index)} ends:", *(f"  {text.escape(n)}" for n in tail)]
    return "".join(f"{line}\n" for line in lines)


def _wait(submission: Submission, first_run: int, updates: _Updates) -> None:
    ask_at, pause_s = 0.0, 1.0
    while len(submission.exit_codes()) < submission.allocations:
        started = time.monotonic()
        if started >= ask_at:
            pause_s = min(pause_s * 1.5, _LONGEST_PAUSE_S)
            ask_at = started + pause_s
            try:
                if not (entries := submission.in_queue()):
                    return
                updates.say("queue", describe_queue(submission, entries))
            except commands.SlurmError as error:  # a busy controller answers again later
                updates.say("queue", f"Slurm does not answer: {error}")
        records = _records(submission.dir, first_run)
        updates.say_failures(records)
        if any(record.attempts for record in records):
            updates.say("progress", text.counts(records, is_live=True).plain)
        time.sleep(max(0.5, 10 * (time.monotonic() - started)))  # reading many records is slow, so rest in proportion


def _records(sweep_dir: Path, first_run: int) -> list[JobRecord]:
    return [record for record in read_stored(sweep_dir).records if record.run >= first_run]
