"""Whatever a job has returned, logged or drawn, and whatever has happened to its record, the sweep can be shown."""

import io
import json
import math
import threading

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ddp_launcher
from ddp_launcher.report.html.data import collect
from ddp_launcher.report.live import LiveView
from ddp_launcher.results.queries import load_results
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.store.records import read_sweep
from report.stored_sweep import table_of, write_sweep

HUGE, SURROGATE = 10**400, "\ud800"
TEXTS = st.text() | st.sampled_from([SURROGATE, "", "job", "value", "\u200b" * 200, "\u4e16" * 200, "[/]\x1b[2J"])
NUMBERS = st.floats() | st.integers() | st.sampled_from([HUGE, -HUGE])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner),
    max_leaves=4,
)


def live_view_of(sweep_dir, bar=""):
    screen = io.StringIO()
    view = LiveView(read_sweep(sweep_dir), 0, {0: {0: bar}}, threading.RLock(), screen)
    return "\n".join(line.plain for line in view.render().renderables)


@settings(max_examples=15, deadline=None)
@given(VALUES, st.dictionaries(TEXTS, NUMBERS, max_size=2), st.sampled_from([[], ["loss"]]))
@example(HUGE, {"loss": HUGE}, [])
@example({SURROGATE: SURROGATE, "loss": -HUGE}, {SURROGATE: 1}, ["loss"])
def test_any_value_and_metrics_can_be_shown(tmp_path_factory, value, metrics, objective):
    sweep_dir = tmp_path_factory.mktemp("sweep")
    running = {"status": "running", "metrics": metrics}
    done = {"plain_value": json.dumps(value), "metrics": metrics}
    write_sweep(sweep_dir, [running, done, {"status": "failed", "failure": str(value)}], ["minimize"], objective)
    (sweep_dir / "0").mkdir()
    (sweep_dir / "0/metrics.jsonl").write_text(json.dumps({**metrics, "step": 0, "_attempt": 1}))
    assert b"3 jobs: 1 done, 1 failed, 1 killed" in table_of(sweep_dir, sort="seconds").encode()
    assert b"job 0" in live_view_of(sweep_dir).encode()
    assert len(json.loads(json.dumps(collect(sweep_dir, False), allow_nan=False))["jobs"]["rows"]) == 3


def test_a_metric_too_large_for_a_float_is_infinite(tmp_path):
    write_sweep(tmp_path, [{"status": "running", "metrics": {"a": HUGE}}, {"metrics": {"a": HUGE, "b": -HUGE}}])
    row = load_results({tmp_path: False})[1]
    assert (row["a"], row["b"]) == (math.inf, -math.inf)
    assert "a=inf" in live_view_of(tmp_path)


@pytest.mark.parametrize("plain", ["1" * 5000, "[" * 5000 + "]" * 5000, '{"a":' * 5000 + "1" + "}" * 5000], ids="ild")
def test_a_value_that_python_cannot_read_back_is_shown_as_its_text(tmp_path, plain):
    write_sweep(tmp_path, [{"plain_value": plain, "value_file": "0.pkl", "value_text": "odd"}], ["minimize"])
    assert load_results({tmp_path: False})[0]["value"] == "odd"
    assert "Not ranked: job 0. For job 0, it gave odd." in table_of(tmp_path)


@pytest.mark.parametrize("depth", [300, 470, 960])
def test_a_deeply_nested_value_can_be_shown(tmp_path, depth):
    nested = ['{"a":' * depth + "1" + "}" * depth, "[" * depth + "]" * depth]
    write_sweep(tmp_path, [{"plain_value": plain, "value_file": "0.pkl", "value_text": "odd"} for plain in nested])
    assert "2 jobs: 2 done" in table_of(tmp_path, sort="value")
    assert len(collect(tmp_path, False)["jobs"]["rows"]) == 2


def test_a_progress_bar_with_a_broken_colour_code_is_shown(tmp_path):
    write_sweep(tmp_path, [{"status": "running"}])
    assert "rank 0: 50%" in live_view_of(tmp_path, f"50%\x1b[{'1' * 5000}m")


@pytest.mark.parametrize(
    "values, winner",
    [
        ([1, 2, 3], "whose records are readable: job 2,"),
        ([[1, 1], [2, 2], [3, 3]], "whose records are readable ("),
    ],
)
def test_damaged_records_are_named_wherever_a_winner_is(tmp_path, values, winner):
    write_sweep(tmp_path, [{"value": value} for value in values], ["minimize"] * (1 if values[0] == 1 else 2))
    assert "readable" not in table_of(tmp_path) and "damaged" not in table_of(tmp_path)
    damaged = [jobs_dir(tmp_path) / name for name in ("0.json", "1.json")]
    damaged[0].write_text("")
    damaged[1].write_text('{"format": 1, "job": 1')
    table = table_of(tmp_path)
    assert winner in table and all(f"{path} is damaged" in table for path in damaged)
    with pytest.warns(UserWarning, match="may be the best") as caught:
        assert [row["job"] for row in ddp_launcher.load_results(tmp_path)] == [2]
    assert [(str(each.message).split()[0], each.filename) for each in caught] == [(str(p), __file__) for p in damaged]


def test_a_sweep_whose_records_are_all_damaged_says_so(tmp_path):
    write_sweep(tmp_path, [{"value": 1}], ["minimize"])
    (jobs_dir(tmp_path) / "0.json").write_bytes(bytes(100))
    assert "0.json is damaged" in table_of(tmp_path)
