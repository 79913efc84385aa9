"""`hydra-ddp table`, from stored records."""

import argparse
import csv
import io
import json
import math
import random

import pytest

from ddp_launcher.cli import table as command
from ddp_launcher.errors import LauncherError
from ddp_launcher.report.html.data import collect
from ddp_launcher.report.table import render_table
from ddp_launcher.store.records import read_sweep
from report.stored_sweep import write_sweep

USUAL = "--rows method --show acc:max"


@pytest.fixture
def table(capfd, tmp_path):
    def run(options=USUAL, *more, dirs=(tmp_path,)):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        command.execute(parser.parse_args([*map(str, dirs), *options.split(), *more]))
        return capfd.readouterr().out

    return run


@pytest.fixture
def entries(table):
    def run(options=USUAL, columns="method acc n", **dirs):
        lines = csv.DictReader(io.StringIO(table(options, "--format", "csv", **dirs)))
        return [" ".join(line[name] for name in columns.split()) for line in lines]

    return run


def job(overrides, result, **fields):
    """A result is a status, curves, `acc`, or both `loss` and `acc`."""
    if isinstance(result, str | dict):
        fields["status" if isinstance(result, str) else "curves"] = result
    else:
        loss, acc = result if isinstance(result, tuple) else (0, result)
        fields["plain_value"] = json.dumps({"loss": loss, "acc": acc})
    return {"overrides": overrides.split(), "fingerprint": overrides, **fields}


def seeds(overrides, *results, first=0, **fields):
    return [job(f"{overrides} seed={seed}", each, **fields) for seed, each in enumerate(results, first)]


def write_search(folder, cells, **info):
    """Each cell has its trials' results, and may have those of the first trial's final runs."""
    jobs = []
    for cell, (trials, *final) in cells.items():
        first, shared = len(jobs), {"search": "s", "cell": cell.split() if info.get("for_each") else []}
        jobs += [job(f"{cell} lr={lr}", x, trial=shared | {"params": {"lr": lr}}) for lr, x in enumerate(trials)]
        round_ = {"first_job": len(jobs), "repeats": len(final), "finalist": first, "finalists": [first]}
        jobs += seeds(f"{cell} lr=0", *final, first=100, trial=shared | round_)
    write_sweep(folder, jobs, ["minimize"], ["loss"], **info)


def test_a_grid_is_selected_by_its_mean_at_the_best_step_and_never_by_what_is_shown(tmp_path, table, entries):
    def run(loss, acc):
        return {"loss": [9, loss, 8], "acc": [100, acc, 0]}

    jobs = seeds("+method=a lr=1", run(0, 90), run(5, 92)) + seeds("+method=a lr=2", run(2, 70), run(2, 72))
    write_sweep(tmp_path, jobs + seeds("+method=a lr=3", run(0, 99), "failed") + seeds("+method=a lr=4", run(0, 99)))
    options = "--rows +method --show acc:max --select loss:min"
    assert entries(options, "acc n overrides") == ["71.0 2 '+method=a lr=2"]
    text = table(options)
    assert "71.0 ± 1.4 (a)" in text and "(a) 2 of 4 configs could not be chosen" in text
    assert "a grid of 4 configs over lr" in text and "at the step of its lowest loss" in text and "tuned" not in text
    assert "acc has also made the choice" in table(f"{USUAL} --select acc:max")


@pytest.mark.parametrize(
    "logged, value, words",
    [
        ({0: 10, 1: 11, 2: 12}, "11.0", "at the step of its lowest loss"),
        ({0: 10, 2: 12}, "12.0", "logged no acc at the selected step, so the best step that has both is taken"),
        ({7: 10, 8: 12}, "", "logged acc at no step that has a loss"),
        ({0: 15}, "15.0", "from one run each (n=1)"),
    ],
)
def test_a_score_of_another_step_is_never_taken_in_silence(tmp_path, table, entries, logged, value, words):
    write_sweep(tmp_path, [job("method=a", {"loss": [3, 1, 2]}) | {"curves": None, "metrics": {"loss": 2, "acc": 15}}])
    lines = [{"step": step, "loss": loss} for step, loss in enumerate([3, 1, 2])]
    lines += [{"step": step, "acc": acc} for step, acc in logged.items()]
    (tmp_path / "0").mkdir()
    (tmp_path / "0/metrics.jsonl").write_text("".join(json.dumps(line | {"_attempt": 1}) + "\n" for line in lines))
    assert entries(f"{USUAL} --select loss:min", "acc") == [value] and words in table(f"{USUAL} --select loss:min")


@pytest.mark.parametrize(
    "lines, value",
    [
        ([(0, "loss"), (0, "acc"), (1, "loss"), (1, "acc"), (2, "loss"), (2, "acc")], "11.0"),
        ([(0, "loss"), (1, "loss acc"), (2, "loss acc")], "11.0"),
        ([(0, "loss"), (1, "loss"), (0, "acc"), (2, "loss"), (1, "acc")], ""),
    ],
)
def test_steps_that_the_script_has_not_given_match_only_one_for_one_or_in_one_call(tmp_path, entries, lines, value):
    write_sweep(tmp_path, [job("method=a", {}) | {"curves": None, "metrics": {"loss": 2, "acc": 12}}])
    curves, ours = {"loss": [3, 1, 2], "acc": [10, 11, 12]}, {"_attempt": 1, "_counted": True}
    rows = [{"step": step, **{name: curves[name][step] for name in names.split()}, **ours} for step, names in lines]
    (tmp_path / "0").mkdir()
    (tmp_path / "0/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert entries(f"{USUAL} --select loss:min", "acc") == [value]


def test_bold_is_the_best_and_its_ties_and_troubled_entries_are_marked(tmp_path, table, entries):
    results = {"best": [9, 8, 7], "tied": [7, 8, 8.5], "behind": [1, 2, 1], "few": [0, 0.1], "nan": [99, 98, math.nan]}
    results |= {status: [99, 98, status] for status in ("failed", "suspect", "pruned", "waiting")}
    jobs = [each for name, values in results.items() for each in seeds(f"method=_{name} data=x", *values)]
    write_sweep(tmp_path, jobs + seeds("method=_best data=y", 1, 2, 3))
    options = f"{USUAL} --cols data"
    assert [each for each in entries(options, "method bold") if "true" in each] == ["_best true", "_tied true"]
    notes = dict(each.split(" ", 1) for each in entries(options, "method notes"))
    assert notes["_few"] == "n=2, where others have n=3." and not notes["_behind"]
    for name, words in {"nan": "nan", "failed": "failed", "suspect": "suspect", "waiting": "not run"}.items():
        assert notes[f"_{name}"].startswith("1 of 3 runs") and words in notes[f"_{name}"]
    assert "(a) No job has these settings." in table(options)


def test_a_baseline_adds_differences_with_their_intervals(tmp_path, table):
    write_sweep(
        tmp_path, seeds("method=1e-3", 1, 5.1, 9) + seeds("method=b", 1.5, 5.5, 9.6) + seeds("method=c", 0, 4, 8.2)
    )
    text = table(USUAL, "--baseline", "method=1e-3")
    assert "+0.50 [+0.25, +0.75]" in text and "-0.97 [-1.35, -0.59]" in text


@pytest.mark.parametrize(
    "options, message",
    [
        ("--rows metod --show acc:max", "Did you mean method"),
        ("--rows acc --show acc:max", "that is a result. Name a setting: method, lr"),
        ("--rows method --show acc", "acc:max or acc:min"),
        ("--rows method --show ac:max", "The columns are: loss, acc"),
        (f"{USUAL} --cols method", "named twice"),
        (f"{USUAL} --mean-over run.seed", "at method=a differ in lr. .* --select"),
        (f"{USUAL} --select loss:min", "differ in run.seed. .* --mean-over if it is a seed.$"),
        (f"{USUAL} --cols lr,run.seed --baseline lr=1", "with a key of --rows: method"),
        (f"{USUAL} --cols lr,run.seed --baseline method=b", "The rows have: a"),
    ],
)
def test_an_error_says_what_would_work(tmp_path, table, options, message):
    write_sweep(tmp_path, [job(f"method=a lr={lr} run.seed={seed}", 1) for lr in (1, 2) for seed in (0, 1)])
    with pytest.raises(LauncherError, match=message):
        table(options)


def test_a_search_shows_its_winners_final_runs_and_speaks_of_tuned_configs(tmp_path, table, entries):
    cells = {
        "method=final": ([(1, 99), (2, 99)], (1, 10), (1.5, 12)),
        "method=single": ([(2, 99), (1, 20), "pruned"],),
        "method=suspect": ([(1, 99), "suspect"],),
        "method=failed": (["failed", "failed"],),
    }
    write_search(tmp_path, cells, for_each=["method"])
    assert entries() == ["final 11.0 2", "single 20.0 1", "suspect  0", "failed  0"]
    text = table()
    assert "job 8 is suspect" in text and "2 of 2 trial runs of a search failed" in text and "pruned" not in text
    assert "these tuned configs" in text and "--for-each method,seed --mean-over seed" in text
    for options, message in {"--cols lr": "lr varies within the search", "--select acc:max": "by loss:min"}.items():
        with pytest.raises(LauncherError, match=message):
            table(f"{USUAL} {options}")
    ending = render_table(read_sweep(tmp_path), tmp_path, is_live=False)
    assert table("--rows method --show loss") in ending
    assert ending.endswith(f"hydra-ddp table {tmp_path} --rows method --show RESULT:max\n")
    assert collect(tmp_path, False)["paper"]["boxes"][0][0][0] == "1.25 ± 0.35"


@pytest.mark.parametrize("best_by, shown", [({"loss": "loss"}, "11.0"), ({}, "12.0")])
def test_a_framework_that_keeps_its_best_model_is_shown_at_that_models_step(tmp_path, entries, best_by, shown):
    trial = job("method=a", {"loss": [3, 1, 2], "acc": [10, 11, 12]}, trial={"search": "s"}, best_by=best_by)
    write_sweep(tmp_path, [trial], ["minimize"], ["loss"], objective="auto")
    assert entries(columns="acc") == [shown]


def test_with_a_search_for_each_seed_the_winners_are_averaged(tmp_path, table, entries):
    cells = {f"method={m} rep={n}": ([(1, acc + n), (2, 99)],) for m, acc in (("a", 10), ("b", 20)) for n in range(3)}
    write_search(tmp_path, cells, for_each=["method", "rep"])
    assert entries(f"{USUAL} --mean-over rep") == ["a 11.0 3", "b 21.0 3"]
    assert "tuned configs" not in table(f"{USUAL} --mean-over rep")
    assert collect(tmp_path, False, ["rep"])["paper"]["head"] == ["method", "loss"]
    with pytest.raises(LauncherError, match="differ in rep"):
        table()


def test_folders_add_methods_and_seeds_but_are_never_chosen_between(tmp_path, entries):
    searches = {"a0": "method=a seed=0", "a1": "method=a seed=1", "again": "method=a seed=0"}
    for name, cell in (searches | {"longer": "method=a seed=2 epochs=9"}).items():
        write_search(tmp_path / name, {cell: ([(1, 10 + len(name)), (2, 99)],)})
    for name, jobs in {"b": seeds("method=b", 1, 2), "more": seeds("method=b", 3, first=2)}.items():
        write_sweep(tmp_path / name, [each | {"config": {"x": 1}} for each in jobs])
    write_sweep(tmp_path / "same", seeds("method=b", 7, config={"x": 1}))

    def of(names, options=USUAL):
        return entries(options, dirs=[tmp_path / name for name in names.split()])

    assert of("a0 a1 b more b") == ["a 12.0 2", "b 2.0 3"]
    assert of("a0 again", f"{USUAL} --rows sweep") == ["a 12.0 1", "a 15.0 1"]
    for names in ("a0 again", "a0 longer", "b same"):
        with pytest.raises(LauncherError, match="the table does not choose"):
            of(names, f"{USUAL} --select loss:min")


def test_users_text_stays_text(tmp_path, table, entries):
    name = "=[a]_<b>|\\x{%}--\x1b"
    write_sweep(tmp_path, [job("i=0", 1, config={"method": name}), job("i=1", 2, config={"method": "b"})])
    assert "=[a]_<b>|\\x{%}--\\x1b  1.000\n" in table()
    assert r"| =\[a\]\_\<b\>\|\\x{%}--\\x1b | 1.000 |" in table(USUAL, "--format", "markdown")
    latex = table(USUAL, "--format", "latex")
    assert r"={[}a{]}\_\textless{}b\textgreater{}\textbar{}\textbackslash{}x\{\%\}-{}-\textbackslash{}x1b &" in latex
    assert r"b & \textbf{2.000} \\" in latex and "merely the best value" in latex
    assert entries(columns="method")[0] == "'" + name


def test_any_numbers_give_a_table(tmp_path, table):
    draw, odd = random.Random(0), [0, 1, 1, -1.7e308, 1.7e308, 5e-324, 1e200, 10**400, math.inf, math.nan, "failed"]
    places = [f"method={method} data={data}" for method in "ab" for data in range(40)]
    write_sweep(tmp_path, [each for place in places for each in seeds(place, *draw.choices(odd, k=2))])
    lines = table(f"{USUAL} --cols data --baseline method=a").splitlines()
    assert [line[0] for line in lines[2:4]] == ["a", "b"] and "nan" not in "".join(lines[2:4])


def test_a_trial_that_stands_in_for_a_final_round_is_marked_and_never_bold(tmp_path, table, entries):
    confirmed = [[(1, 50), (2, 40)], (1, 51), (1, 52), (1, 50)]
    cells = {"method=a": confirmed, "method=b": confirmed, "method=c": [[(1, 99)], "interrupted", "waiting"]}
    write_search(tmp_path, cells, for_each=["method"])
    assert entries(columns="method acc bold") == ["a 51.0 true", "b 51.0 true", "c 99.0 false"]
    assert "final round has no result yet" in table() and "Trials: 1, where others had 2." in table()
    for options, message in (
        ("--cols seed --show acc:max", "seed varies among"),
        ("--show loss:max", "told to minimize"),
    ):
        with pytest.raises(LauncherError, match=message):
            table(f"--rows method {options}")


def test_settings_that_differ_between_runs_and_that_no_key_explains_are_named(tmp_path, table):
    def method(name, epochs):
        return seeds(f"method={name}", 1, 2, config={"method": {"name": name}, "epochs": epochs})

    write_sweep(tmp_path / "ab", method("a", 4) + method("b", 4))
    for epochs in (4, 40):
        write_sweep(folder := tmp_path / str(epochs), method("c", epochs))
        text = table(dirs=[tmp_path / "ab", folder])
        assert ("did not all use the same epochs." in text) == ("did not all" in text) == (epochs == 40)
