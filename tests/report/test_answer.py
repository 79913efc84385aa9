"""The page opens with the winner, the verdict and the overrides that `status` gives."""

import math
import shlex

import pytest

from ddp_launcher.report.html import choices
from ddp_launcher.report.means_table import verdicts
from ddp_launcher.results.means import average
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.results.selection import View
from report.reader import in_both_browsers
from report.stored_sweep import table_of, write_sweep


def three_nets():
    """b is clearly ahead of a, and c is ahead of b by chance."""
    accuracies = {"a": [0.5, 0.6, 0.55], "b": [0.69, 0.81, 0.75], "c": [0.9, 0.65, 0.76]}
    return [
        {"overrides": [f"net={net}", f"seed={seed}"], "curves": {"epoch": [9], "accuracy": [x], "loss": [1 - x]}}
        for net, values in accuracies.items()
        for seed, x in enumerate(values)
    ]


def status_verdicts(sweep_dir, where=(), **options):
    return verdicts(average(tabulate([SweepJobs.read(sweep_dir, is_live=False)]), ["seed"], where), View(**options))


@in_both_browsers
def test_the_winners_overrides_are_copied_whole_and_find_it_again(tmp_path, read):
    path = "/data/" + "long/" * 40 + "train.bin"
    own = ["+warmup=200", "note='c, d'", f"path={path}", "lr=0.0012345678901234"]
    jobs = [
        {"overrides": ["+warmup=20", "note=a", "path=b", "lr=1", "+all=1"], "value": 0.75},
        {"overrides": [*own, "+all=1"], "value": 0.5},
        {"overrides": ["+warmup=2000", "note=c", "path=b", "lr=1", "+all=1"], "value": math.nan},
    ]
    write_sweep(tmp_path, jobs, ["minimize"])
    reader = read(tmp_path, width=375, height=700)
    assert reader.texts(".scores") == ["0.5 value"]
    (title,), (overrides,) = reader.texts("#answer h2"), reader.texts(".overrides code")
    assert f"* {title}, 0.5: {overrides}\n" in table_of(tmp_path) and shlex.split(overrides) == own
    lead, unranked = reader.texts("#verdict p")
    assert lead.startswith("It leads job 0 by 0.25.") and reader.texts("#verdict b") == ["noise was not measured"]
    assert unranked in table_of(tmp_path)

    copy, copy_with_shared = reader.page.locator("#answer button").all()
    assert reader.copy(copy) == overrides and reader.jobs() == [1]
    assert shlex.split(reader.copy(copy_with_shared)) == [*own, "+all=1"] and reader.jobs() == [1]


@pytest.mark.parametrize(("second", "conclusion"), [([5, 6.1, 7], "the lead is real"), ([3, 1, 2.5], "it is tied")])
def test_the_verdict_is_that_of_status(tmp_path, read, second, conclusion):
    values = {1: [1, 2, 3], 2: second}
    jobs = [{"overrides": [f"lr={lr}", f"seed={n}"], "value": values[lr][n]} for lr in values for n in range(3)]
    write_sweep(tmp_path, jobs, mean_over=["seed"])
    reader = read(tmp_path, height=500)
    assert not reader.texts("#verdict p") and reader.texts("#winners code") == ["lr=1", "lr=2"]
    assert reader.texts(".scores")[0] == "2 lowest mean value" + "jobs 0-2"
    for direction, winner in [("lower", "lr=1"), ("higher", "lr=2")]:
        reader.judge_by(direction=direction)
        assert reader.texts("#verdict p") == status_verdicts(tmp_path, sort="value", descending=direction == "higher")
        assert reader.texts("#verdict b") == [conclusion] and reader.texts("#winners code") == [winner]


@in_both_browsers
def test_the_reader_chooses_the_result_and_two_configs_get_a_verdict(tmp_path, read):
    write_sweep(tmp_path, three_nets(), mean_over=["seed"])
    reader = read(tmp_path)
    assert not reader.texts(".winner, #verdict p")  # least of all on `epoch`
    reader.choose("3-5", "0-2")
    assert reader.texts("#pair div") == ["To see which is ahead, choose a result and its direction."]
    reader.judge_by("accuracy", "higher", within="#pair")
    assert reader.texts("#winners code") == ["net=c"] and reader.page.input_value("#parameters select") == "accuracy"
    (sentence,) = status_verdicts(tmp_path, ["net=a,b"], sort="accuracy", descending=True)
    assert reader.texts("#pair div p")[0] == sentence
    assert "leads net=a by 0.2 (95% interval 0.175 to 0.225): the lead is real" in sentence
    reader.choose("0-2", "6-8")
    assert reader.texts("#pair b") == ["it is tied"]
    reader.judge_by("loss")
    assert not reader.texts("#verdict p, #pair b")  # it does not inherit the direction of the accuracy

    reader.judge_by("accuracy")
    reader.page.get_by_label("9 jobs").click()
    reader.choose(0, 3)
    assert "the lead of job 3 over job 0 is 0.19. These are single runs" in reader.texts("#pair div")[0]


def test_a_search_opens_with_its_objective_and_a_pair_without_a_test_gets_its_command(app, read, monkeypatch):
    monkeypatch.setattr(choices, "_MOST_PAIRS", 2)
    write_sweep(app.sweep_dir, three_nets(), ["minimize"], ["loss"], mean_over=["seed"])
    reader = read(app.sweep_dir, height=700)
    assert reader.texts("#verdict p") == status_verdicts(app.sweep_dir)
    assert reader.page.locator("#answer").get_by_label("Direction").is_disabled()
    reader.choose("0-2", "3-5")
    assert "the lead of jobs 3-5 over jobs 0-2 is 0.2." in reader.texts("#pair div p")[0]
    command = shlex.split(reader.texts("#pair code")[0])
    assert command[:3] == ["hydra-ddp", "status", "."] and "leads net=a by 0.2 (95%" in app.status(*command[3:])
    reader.judge_by("accuracy", "lower")
    assert "net=a has the lowest mean accuracy" in reader.texts("#verdict p")[0]


def test_cells_are_judged_apart(tmp_path, read):
    jobs = [
        {"overrides": [f"data={'ab'[n // 2]}", f"x={n % 2}"], "value": {"loss": n, "score": n}}
        | {"trial": {"search": "s", "cell": [f"data={'ab'[n // 2]}"]}}
        for n in range(4)
    ]
    write_sweep(tmp_path, jobs, ["minimize"], ["loss"], for_each=["data"])
    reader = read(tmp_path, height=700)
    assert reader.texts(".scores .note") == ["data=a: job 0", "data=b: job 2"]
    reader.judge_by("score", "higher")
    assert reader.texts(".scores .note") == ["data=a: job 1", "data=b: job 3"]
    reader.choose(1, 3)
    assert reader.texts("#pair div")[0].startswith("No verdict: they belong to two searches")


def test_the_top_names_jobs_whose_results_are_not_finite(tmp_path, read):
    losses = [1, math.nan, 2, math.nan, math.inf, 3]
    jobs = [{"overrides": [f"lr={n}"], "curves": {"loss": [5, x], "norm": [5, x]}} for n, x in enumerate(losses)]
    jobs[5]["status"] = "suspect"
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path)
    assert reader.texts("#totals .dotted") == ["2 done", "3 done, but NaN or infinite", "1 suspect"]
    assert reader.texts("#warnings p") == [
        "Jobs 1, 3 ended with NaN in loss, norm.",
        "Job 4 ended with an infinite value in loss, norm.",
    ]
    reader.choose(0)
    assert reader.points("#parameters")[0] and (1, 3) in reader.points("#curves")[0]  # the suspect job is drawn too


def test_with_repeats_the_best_mean_wins_and_not_the_luckiest_job(tmp_path, read):
    values = {1: [0, 9], 2: [3, 4]}
    jobs = [{"overrides": [f"lr={lr}", f"seed={n}"], "value": values[lr][n]} for lr in values for n in range(2)]
    write_sweep(tmp_path, jobs, ["minimize"])
    reader = read(tmp_path, height=500, mean_over=["seed"])
    assert "2 configs that ran to their end: jobs 2-3, with the lowest mean value" in reader.texts("#answer h2")[0]
    assert reader.texts(".scores") == ["3.5 value"] and reader.texts(".overrides code") == ["lr=2"]
    assert reader.texts("tr.best td:first-child") == ["2-3"] and "lr=2 has the lowest" in reader.texts("#verdict")[0]


def test_one_job_has_no_verdict_and_superseded_jobs_are_counted(tmp_path, read):
    write_sweep(
        tmp_path,
        [
            {
                "overrides": ["x=1"],
                "value": 2,
            },
            {"overrides": ["x=2"], "value": 3, "replaces": ["0"]},
        ],
    )
    reader = read(tmp_path, height=500)
    assert reader.jobs() == [1] and reader.texts(".scores > *") == ["3 value", "job 1"]
    assert not reader.texts("#verdict p") and "1 more that later runs have superseded" in reader.texts(".card")[0]


def test_a_pareto_front_is_listed_and_has_named_axes(tmp_path, read):
    values = [[2, 1], [1, 2], [3, 3]]
    write_sweep(tmp_path, [{"overrides": [f"x={x}"], "value": each} for x, each in enumerate(values)], ["minimize"] * 2)
    reader = read(tmp_path)
    assert f"* {reader.texts('#answer h2')[0]}: 0-1\n" in table_of(tmp_path)
    assert reader.texts(".overrides code") == ["x=1", "x=0"] and reader.texts("tr.best td:first-child") == ["0", "1"]
    assert list(reader.axes()) == [("value.0", "value.1"), ("x", "value.0"), ("job", "value.0")]
    assert reader.points("#parameters")[0] == {(2, 1), (1, 2), (3, 3)}
    reader.judge_by("value.1")
    assert reader.texts("#winners code") == ["x=0"]


def test_the_advice_to_share_gpus_is_that_of_status(tmp_path, read):
    small = {"devices": ["0"], "peak_gpu_memory_mb": 100, "gpu_total_memory_mb": 1000, "gpu_use_percent": 10}
    write_sweep(tmp_path, [small] * 2)
    (advice,) = read(tmp_path, height=500).texts("#advice")
    assert advice.endswith("jobs_per_device=2") and advice in table_of(tmp_path)
