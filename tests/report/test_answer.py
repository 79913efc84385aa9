"""The page opens with the winner, the verdict and the overrides that `status` gives."""

import math
import shlex

import pytest

from ddp_launcher.report.table import render_table
from ddp_launcher.store.records import read_sweep
from report.stored_sweep import table_of, write_sweep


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
    write_sweep(tmp_path, jobs, ["minimize"], mean_over=["seed"])
    reader = read(tmp_path, height=500)
    assert reader.texts("#verdict p") == render_table(read_sweep(tmp_path), tmp_path, is_live=False).splitlines()[-1:]
    assert reader.texts("#verdict b") == [conclusion]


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


def test_the_advice_to_share_gpus_is_that_of_status(tmp_path, read):
    small = {"devices": ["0"], "peak_gpu_memory_mb": 100, "gpu_total_memory_mb": 1000, "gpu_use_percent": 10}
    write_sweep(tmp_path, [small] * 2)
    (advice,) = read(tmp_path, height=500).texts("#advice")
    assert advice.endswith("jobs_per_device=2") and advice in table_of(tmp_path)
