"""Every case in cases/, as the jobs of one sweep."""

import contextlib
import re
import time

import pytest
import torch
from torch.distributed import fsdp

from hangs.catalogue import CASES, DEADLOCKS, HEALTHY, STALLS, sweep_command
from harness import DEADLINE_S, HYDRA_DDP, App, has_gloo_recorder, wait_until

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(6 * DEADLINE_S)]


FEATURES = {
    "recorder": has_gloo_recorder(),
    "fully_shard": hasattr(fsdp, "fully_shard") and hasattr(torch.cpu.Stream, "record_event"),
}
NAMES = {"recorder": "flight recorder for gloo", "fully_shard": "fully_shard for the CPU"}
RUNNABLE = [case for case in CASES if all(FEATURES[name] for name in case.needs)]


def each(cases):
    def skips(case):
        return [
            pytest.mark.skipif(not FEATURES[name], reason=f"this torch has no {NAMES[name]}") for name in case.needs
        ]

    return pytest.mark.parametrize("case", [pytest.param(case, marks=skips(case), id=case.name) for case in cases])


class Sweep:
    """Runs until only the stalled jobs are left, and then cancels them."""

    def __init__(self, app):
        run = app.spawn(sweep_command(RUNNABLE, f"hydra.sweep.dir={app.sweep_dir}", "hydra.launcher.stall_s=10"))
        self.folder = app.sweep_dir
        with contextlib.suppress(AssertionError):  # each case's own test says what is wrong
            wait_until(lambda: run.process.poll() is not None or _has_settled(app), timeout_s=3 * DEADLINE_S)
        self.stacks = app.spawn([*HYDRA_DDP, "stacks", app.sweep_dir]).wait().output
        self.records = {case.name: record for case, record in zip(RUNNABLE, app.records(), strict=True)}
        app.spawn([*HYDRA_DDP, "cancel", app.sweep_dir]).wait()
        self.output = run.wait(None).output


def _has_settled(app):
    """Whether every job has ended, but for those that must stall, and these are marked."""
    time.sleep(0.5)  # reading all records without a pause would take a core from the jobs
    records = app.records()
    left = [(case, record) for case, record in zip(RUNNABLE, records, strict=False) if record["seconds"] is None]
    return len(records) == len(RUNNABLE) and all(case in STALLS and record["stall"] for case, record in left)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    app = App(tmp_path_factory.mktemp("hangs"))
    try:
        yield Sweep(app)
    finally:
        app.assert_nothing_left()


def lines_by_rank(text, file):
    """Reads headings such as `Ranks 0,2-3 wait in barrier at file:12:`."""
    lines = {}
    for ranks, line in re.findall(rf"^ *Ranks? ([\d,-]+) .* at {file}:(\d+)(?: with .*)?:$", text, re.MULTILINE):
        for first, _, last in (span.partition("-") for span in ranks.split(",")):
            lines.update(dict.fromkeys(range(int(first), int(last or first) + 1), int(line)))
    return lines


@each(DEADLOCKS)
def test_a_deadlock_fails_and_its_report_has_each_ranks_line(sweep, case):
    record = sweep.records[case.name]
    assert record["status"] == "failed" and record["failure"].startswith("deadlock: "), record["stall"]
    assert lines_by_rank((sweep.folder / case.name / "failure.txt").read_text(), case.file) == case.lines


@each(STALLS)
def test_a_hang_that_cannot_be_proven_is_marked_and_left_running(sweep, case):
    record = sweep.records[case.name]
    assert record["status"] == "running" and record["stall"]
    assert f"(case={case.name}) has shown no progress" in sweep.output
    (shown,) = (text for text in sweep.stacks.split("\n\n") if f"(case={case.name})" in text)
    assert all(f"for rank {rank}, which" in shown for rank in case.awaited)
    assert lines_by_rank(shown, case.file) == case.lines
    logs = "".join(log.read_text() for log in (sweep.folder / case.name / "console").iterdir())
    assert all(re.search(rf"at {case.file}:{line}( with .*)?:", logs) for line in case.lines.values())


@each(HEALTHY)
def test_a_healthy_job_is_not_ended(sweep, case):
    record = sweep.records[case.name]
    assert record["status"] == "done", record["failure"]
