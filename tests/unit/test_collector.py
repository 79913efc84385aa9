"""Which collected values count, when they are passed on, and when the pruner hears of them."""

import json
import threading
from types import SimpleNamespace

import pytest

from ddp_launcher.protocol.metrics import Batch, CollectionPlan, Row
from ddp_launcher.rank.metrics import collector as module
from ddp_launcher.store.metrics import Curves, read_curves


@pytest.fixture
def rank(monkeypatch):
    rank = SimpleNamespace(number=0, may_prune=True, now=100.0, sent=[], asked=[])
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: rank.now))
    rank.collector = module.Collector(
        CollectionPlan(True, ("val",), "val"),
        lambda: rank.may_prune,
        lambda: rank.number == 0,
        rank.sent.append,
        lambda values, step: rank.asked.append((step, values)),
    )
    rank.rows = lambda: [row for batch in rank.sent for row in batch.rows]
    return rank


def test_a_name_belongs_to_its_first_source_until_the_script_logs_it(rank):
    rank.collector.add("wandb", {"a": 1, "picture": object(), "text": "3", "step": 7}, 5)
    rank.collector.add("mlflow", {"a": 1, "b": 2}, 5)
    rank.collector.claim({"a": 0})
    rank.collector.add("wandb", {"a": 3}, 6)
    rank.collector.note_best("wandb", {"a": "a"})
    rank.collector.finish()
    assert rank.sent == [Batch([Row("wandb", 5, {"a": 1, "step_": 7})]), Batch([Row("mlflow", 5, {"b": 2})])]


def test_without_a_step_each_name_counts_its_own(rank):
    for values in ({"epoch": 0}, {"epoch": 0}, {"epoch": 0, "val": 4}):
        rank.collector.add("wandb", values, None)
    assert [row.step for row in rank.rows() if "val" in row.values] == [0]


def test_frequent_values_wait_for_a_batch_and_none_is_lost(rank):
    for step in range(1000):
        rank.now += 0.01
        for name in "abc":
            rank.collector.add("tensorboard", {name: step}, step)
    assert len(rank.sent) < 25
    rank.collector.add("tensorboard", {"rare": 1}, 1000)
    for name in "abc":
        assert [row.values[name] for row in rank.rows() if name in row.values] == list(range(1000))
    assert rank.rows()[-1].values == {"rare": 1}


@pytest.mark.parametrize("number", [0, 1])
def test_each_rank_asks_once_about_the_latest_value_and_only_rank_0_records(rank, number):
    rank.number = number
    for step in (0, 1):
        rank.collector.add("lightning", {"val": step}, step)
    for _ in range(2):
        rank.collector.ask_pruner()
    assert rank.asked == [(1, {"val": 1})] and len(rank.rows()) == (0 if number else 2)


def test_where_the_pruner_is_not_asked(rank):
    collector = rank.collector
    collector.add("wandb", {"val": 1}, 0)
    (thread := threading.Thread(target=collector.ask_pruner)).start()
    thread.join()
    try:
        raise ValueError
    except ValueError:
        collector.ask_pruner()
    collector.on_training_end()
    collector.ask_pruner()
    collector.add("wandb", {"val": 1}, 1, may_prune=False)
    collector.ask_pruner()
    rank.may_prune = False
    collector.add("wandb", {"val": 1}, 2)
    collector.ask_pruner()
    assert not rank.asked


def test_a_curve_has_no_collected_value_of_a_name_that_the_script_logs(tmp_path):
    lines = [
        {"step": 50, "a": 9, "b": 1, "_source": "wandb", "_attempt": 1},
        {"step": 0, "a": 1, "_attempt": 1},
        {"step": 0, "a": 9, "b": 2, "_source": "wandb", "_attempt": 2},
        {"step": 1, "a": 2, "_attempt": 2},
    ]
    (path := tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert (curves := read_curves(path)) == {"a": [(0, 1), (1, 2)], "b": [(0, 2)]} and curves.collected == {"b"}


def test_in_a_later_attempt_a_counted_step_is_not_for_the_pruner():
    sent, asked = [], []
    plan = CollectionPlan(True, ("val",), "val", is_first_attempt=False)
    collector = module.Collector(plan, lambda: True, lambda: True, sent.append, lambda values, step: asked.append(step))
    for step in (None, 7):
        collector.add("wandb", {"val": 1}, step)
        collector.ask_pruner()
    assert asked == [7] and [row.is_counted for batch in sent for row in batch.rows] == [True, False]


@pytest.mark.parametrize(
    "later, curve",
    [
        ([(0, True), (1, True)], [(0, 5), (1, 5), (2, 7), (3, 7)]),
        ([(0, True), (1, False)], [(0, 7), (1, 7)]),  # MLflow's steps 0 and 1
        ([(1, False), (2, False)], [(0, 5), (1, 7), (2, 7)]),
    ],
)
def test_only_a_given_step_replaces_an_earlier_attempts_points(later, curve):
    curves = Curves()
    for step in range(2):
        curves.add(step, 1, {"val": 5}, is_counted=True)
    for step, is_counted in later:
        curves.add(step, 2, {"val": 7}, is_counted=is_counted)
    assert curves["val"] == curve


def test_values_of_one_call_keep_one_step_in_a_later_attempt():
    curves = Curves()
    for attempt in (1, 2):
        for step in range(3):
            curves.add(step, attempt, {"val": step} | ({"test": step} if step == 1 else {}), is_counted=True)
    assert curves["test"] == curves["val"][1::3] == [(1, 1), (4, 1)]
