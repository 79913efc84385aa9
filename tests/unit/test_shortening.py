"""Titles, the live view and the table keep what tells one job from the others, however narrow the screen."""

import io
import itertools
import threading

from hypothesis import given
from hypothesis import strategies as st

from ddp_launcher.coordinator.job import describe
from ddp_launcher.report import layout
from ddp_launcher.report.live import LiveView
from ddp_launcher.store.records import read_sweep
from ddp_launcher.system.shortening import JobLabels, cut_middle, shorten_apart
from report.stored_sweep import table_of, write_sweep

SHARED = ["trainer.default_root_dir=/scratch/someone/a_project/with_many/experiments/of_this_year"]
AXES = {
    "data.path": [f"/scratch/someone/datasets/images/{size}/preprocessed/shards/train/all.tar" for size in (64, 224)],
    "model.optimizer.lr": [0.100001, 0.100002],
    "model.encoder.dropout": [0.123456789, 0.5],
    "model.decoder.dropout": [0, 1],
    "+trainer.callbacks.early_stopping.patience": [3, 9],
}
GRID = [
    [*SHARED, *(f"{key}={value}" for key, value in zip(AXES, values, strict=True))]
    for values in itertools.product(*AXES.values())
]


@given(st.lists(st.text("ab/…", max_size=30)), st.integers(1, 12))
def test_texts_that_differ_stay_different(texts, width):
    short = shorten_apart(texts, lambda text: cut_middle(text, width))
    assert short.keys() == set(texts) and len(set(short.values())) == len(short)


def test_a_title_keeps_every_swept_key():
    labels = JobLabels(itertools.chain(*GRID), SHARED)
    titles = [describe(0, overrides, labels) for overrides in GRID]
    assert titles[0] == "Job 0 (path=…64… lr=0.100001 encoder.dropout=0.1235 decoder.dropout=0 patience=3)"
    assert len(set(titles)) == len(GRID)


def test_a_searchs_title_rounds_its_draws_and_is_long_rather_than_incomplete():
    drawn = [f"model.parameter_{n}=0.000{n}23456789" for n in range(1, 9)]
    expected = " ".join(f"parameter_{n}=0.000{n}235" for n in range(1, 9))
    assert describe(0, [*drawn, *SHARED], JobLabels([], SHARED)) == f"Job 0 ({expected})"


def test_the_live_view_wraps_swept_keys_and_cuts_only_what_follows(tmp_path):
    running = {"status": "running", "devices": list("01234567"), "metrics": {"loss": 0.5}}
    write_sweep(tmp_path, [{"overrides": overrides} for overrides in GRID[1:]] + [{"overrides": GRID[0], **running}])
    view = LiveView(read_sweep(tmp_path), 0, {}, threading.RLock(), io.StringIO())
    visible = " ".join(line.plain[:49] for line in view.lines(width=50, height=24)).split()
    assert {"path=…64…", "lr=0.100001", "encoder.dropout=0.1235", "decoder.dropout=0", "patience=3"} <= set(visible)


def test_the_live_view_shows_the_step_at_every_width(tmp_path):
    running = {"status": "running", "step": 1200, "metrics": {"loss": 0.5}}
    write_sweep(tmp_path, [{"overrides": GRID[-1]}, {"overrides": GRID[0], **running}])
    view = LiveView(read_sweep(tmp_path), 0, {}, threading.RLock(), io.StringIO())
    for width in range(30, 130):
        assert any("step 1200  loss=0.5" in line.plain[:width] for line in view.lines(width, height=24))


def test_swept_keys_without_room_for_a_column_go_below_their_row(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "_PIPE_WIDTH", 70)
    write_sweep(tmp_path, [{"overrides": overrides, "value": 1} for overrides in GRID])
    table = table_of(tmp_path, every_job=True).partition("32 jobs")[0]
    rows = " ".join(table.partition("─\n")[2].split()).split(" done ")
    assert "0 …64… 0.100001 0.1235" in rows[0] and "trainer.callbacks.early_stopping.patience=3" in rows[1]
    assert max(map(len, table.splitlines())) <= 70 and table.count("patience=") == 32
