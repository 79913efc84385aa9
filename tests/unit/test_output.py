"""Cutting output into lines, and drawing the table and the live view."""

import re
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.node.supervisor.lines import LineSplitter
from ddp_launcher.report.live import estimate_left_s
from ddp_launcher.report.table import render_table
from ddp_launcher.store.record import JobRecord


@given(st.lists(st.text("ab\r\n", max_size=6)))
def test_lines_do_not_depend_on_how_they_were_cut(pieces):
    whole, cut = LineSplitter(), LineSplitter()
    expected = whole.feed("".join(pieces).encode()) + whole.flush()
    assert b"".join(cut.feed(piece.encode()) for piece in pieces) + cut.flush() == expected


def record(job, status, **fields):
    return JobRecord(str(job), job, [f"lr={job}", "model=[bold]x\x1b[2J"], "", str(job), status, **fields)


def test_the_table_stays_short_shows_failures_and_takes_text_literally():
    records = [record(job, "failed" if job in (700, 701, 900) else "done", failure="why") for job in range(1000)]
    table = render_table(records, Path("dir"), is_live=False)
    assert len(table.splitlines()) < 40
    assert re.search(r"900 +900 +failed +why", table)
    assert "Failed: jobs 700-701, 900." in table
    assert r"model=[bold]x\x1b[2J" in table


def test_the_estimate():
    running = [record(job, "running") for job in (1, 2)]
    assert estimate_left_s(running, 2) is None
    assert estimate_left_s([record(0, "done", seconds=10), *running, *[record(3, "waiting")] * 4], 7) == 30
    assert estimate_left_s([record(0, "pruned", seconds=10), *running], 7) == 30  # a search has not drawn the rest
