"""Comparing curves, the parameters' axes, and the timeline."""

import math

import pytest
from playwright.sync_api import expect

from report.reader import in_both_browsers
from report.stored_sweep import write_sweep


def labelled_curves(reader):
    (traces,) = reader.traces("#curves")
    return {trace["name"]: (trace["line"]["color"], trace["y"][:-1]) for trace in traces if trace["showlegend"]}


def highest_tick(reader):
    return float(reader.charts("#curves").locator(".ytick").last.text_content())


def test_chosen_jobs_get_distinct_curves_and_their_differences(tmp_path, read):
    jobs = [
        {
            "overrides": [f"lr={job}", f"net={'ab'[job // 6]}"],
            "config": {"width": 64 if job == 4 else 32, "depth": job // 6},
            "curves": {"loss": [20 + job, job]},
        }
        for job in range(12)
    ]
    jobs[11] |= {"status": "pruned", "curves": {"loss": [31]}}
    write_sweep(tmp_path, jobs, ["minimize"], ["loss"])
    reader = read(tmp_path)
    assert reader.legend() == ["pruned", "done", "best"] and len(reader.points("#curves")[0]) == 23

    reader.choose(4, 1, 2)
    curves = labelled_curves(reader)
    assert reader.legend() == list(curves) == ["job 4: lr=4", "job 1: lr=1", "job 2: lr=2"]
    assert [values for _, values in curves.values()] == [[24, 4], [21, 1], [22, 2]]
    assert len({color for color, _ in curves.values()}) == 3
    compared = reader.comparison()
    assert reader.texts("#rows th") == ["job", "status", "loss", "lr", "net", "seconds", "width", "depth"]
    assert list(compared) == ["lr", "width", "status", "loss", "seconds", "overrides"]
    assert (compared["width"], compared["loss"]) == (["64", "32", "32"], ["4", "1", "2"])
    assert highest_tick(reader) == 25  # other jobs reach 31
    reader.choose(4)
    assert labelled_curves(reader) == {name: curves[name] for name in ("job 1: lr=1", "job 2: lr=2")}

    best = reader.charts("#parameters").first.locator(".trace").nth(2).locator(".point")
    assert reader.hover(best) == ["job 0, done", "lr = 0", "net = a", "loss: 0", "seconds: 1"]
    best.click(force=True)
    expect(reader.page.locator("tr.chosen td:first-child")).to_have_text(["0", "1", "2"])
    assert reader.copy(reader.page.locator("#comparison .copy").last) == "lr=0 net=a"

    reader.page.click("#clear")
    reader.filter("")
    assert highest_tick(reader) == 30
    reader.filter("job=3,5,7")
    assert reader.legend() == ["job 3: lr=3 net=a", "job 5: lr=5 net=a", "job 7: lr=7 net=b"]
    assert reader.comparison()["depth"] == ["0", "0", "1"] and len(reader.points("#parameters")[0]) == 3
    reader.page.set_viewport_size({"width": 150, "height": 2400})
    expect(reader.page.locator("#curves .legendtext").first.locator("tspan")).to_have_text(["job 3: lr=3", "net=a"])


def test_a_config_is_a_mean_curve_with_a_band(tmp_path, read):
    losses = {"a": [[4, 1], [6, 2], [8, 3]], "b": [[9, 7, 5], [9, 9], [100, 100]]}
    jobs = [
        {"overrides": [f"net={net}", f"seed={seed}"], "curves": {"loss": curve}}
        for net, curves in losses.items()
        for seed, curve in enumerate(curves)
    ]
    jobs[-1]["status"] = "failed"
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path, mean_over=["seed"])
    assert [values for _, values in labelled_curves(reader).values()] == [[6, 2], [9, 8]]
    (traces,) = reader.traces("#curves")
    band_of_a, band_of_b = (trace["y"] for trace in traces if "fill" in trace)
    assert band_of_a == [8, 3, 1, 4] and band_of_b == pytest.approx([9, 8 + 2**0.5, 8 - 2**0.5, 9], abs=1e-4)
    assert (2, 5) in reader.points("#curves")[0]  # the repeat that went on after the mean's end
    reader.choose("0-2", "3-5")
    assert reader.comparison()["loss"] == ["2 ± 1", "7 ± 2.8"]
    reader.page.get_by_label("6 jobs").click()
    assert len(reader.legend()) == 6


def test_a_repeat_that_goes_nan_ends_the_mean_but_hides_no_other(tmp_path, read):
    losses = [[4, math.nan, math.nan], [2, 1, 0]]
    write_sweep(tmp_path, [{"overrides": [f"seed={n}"], "curves": {"loss": each}} for n, each in enumerate(losses)])
    (traces,) = read(tmp_path, mean_over=["seed"]).traces("#curves")
    assert [(trace["x"], trace["y"]) for trace in traces if trace["mode"] == "markers"] == [([2], [0]), ([0], [3])]


def test_repeats_that_share_no_step_are_drawn_without_a_mean(tmp_path, read):
    write_sweep(tmp_path, [{"overrides": [f"seed={seed}"], "curves": {"loss": [seed]}} for seed in range(2)])
    (tmp_path / "1/metrics.jsonl").write_text('{"step": 7, "_attempt": 1, "loss": 1}\n')
    reader = read(tmp_path, mean_over=["seed"])
    assert reader.points("#curves") == [{(0, 0), (7, 1)}] and reader.legend() == ["jobs 0-1"]


def test_axes_have_the_scales_of_the_space_and_count_what_they_leave_out(tmp_path, read):
    paths = [f"/datasets/imagenet/processed/2024/{part}/shards/train/of/the/day/index.json" for part in ("v1", "v2")]
    trial = {"search": "s", "space": ["+wd=tag(log,interval(1e-4,1e-3))", "dropout=interval(0,0.5)", "path=a,b"]}
    # These samples suggest the opposite scales.
    drawn = [(2e-4, 0.001, 1), (5e-4, 0.004, 2), (8e-4, 0.45, 3), (3e-4, 0.002, math.nan), (4e-4, 0.1, math.inf)]
    jobs = [
        {"overrides": [f"+wd={wd}", f"dropout={dropout}", f"path={paths[job % 2]}"], "curves": {"loss": [loss]}}
        for job, (wd, dropout, loss) in enumerate(drawn)
    ]
    write_sweep(tmp_path, [job | {"trial": trial} for job in jobs], ["minimize"], ["loss"])
    reader = read(tmp_path)
    scales = {x: scale for (x, _), scale in reader.axes().items()}
    assert scales == {"wd": "log", "dropout": "linear", "path": "linear", "job": "linear"}
    assert reader.points("#parameters")[0] == {(2e-4, 1), (5e-4, 2), (8e-4, 3)}
    assert reader.texts("#left-out") == [
        "Not drawn: 1 job whose loss is NaN (3). Not drawn: 1 job whose loss is infinite (4)."
    ]
    assert reader.charts("#parameters").last.locator(".xtick").all_text_contents() == ["0", "1", "2"]
    ticks = reader.charts("#parameters").nth(2).locator(".xtick").all_text_contents()
    assert ticks == reader.column("path")[:2] == ["…v1/…", "…v2/…"]
    reader.choose(0, 1)
    assert reader.comparison()["path"] == paths and reader.texts("#comparison mark") == ["v1/", "v2/"]


@in_both_browsers
def test_a_narrow_window_shows_whole_labels_and_does_not_scroll_sideways(tmp_path, read):
    keys = [f"model.encoder.block_{number}.attention_dropout_probability" for number in range(10)]
    jobs = [{"overrides": [f"{key}={job}" for key in keys], "curves": {"loss": [2, job]}} for job in range(3)]
    write_sweep(tmp_path, jobs, ["minimize"], ["loss"])
    reader = read(tmp_path, width=375, height=667)
    reader.choose(0, 1, 2)
    for section in ("#curves", "#timeline"):
        reader.page.locator(section).scroll_into_view_if_needed()
        reader.charts(section)
    label = reader.hover(reader.page.locator("#timeline .point").nth(1))
    assert label == ["job 1, done, 1 s", *(f"{key} = 1" for key in keys), "loss: 1", "seconds: 1"]
    assert reader.page.locator("html").evaluate("(it) => it.scrollWidth === it.clientWidth")


@in_both_browsers
def test_the_pointer_finds_a_curve_between_its_steps(tmp_path, read):
    # Other curves have points all along the way of job 0, which has logged two steps.
    jobs = [{"curves": {"loss": [0, 10]}}] + [{"curves": {"loss": [n + 0.1] * 11}} for n in range(11)]
    write_sweep(tmp_path, jobs)
    (tmp_path / "0/metrics.jsonl").write_text(
        "".join(f'{{"step": {n}, "_attempt": 1, "loss": {n}}}\n' for n in (0, 10))
    )
    reader = read(tmp_path)
    reader.choose(0)
    for step in (1, 2.5, 4, 6, 9):
        reader.page.mouse.move(*reader.position("#curves", step, step))
        end = 0 if step < 5 else 10
        assert reader.texts("#tip div")[:2] == ["job 0, done", f"loss at step {end}: {end}"]
    reader.page.mouse.click(*reader.position("#curves", 8.5, 2.1))
    expect(reader.page.locator("tr.chosen td:first-child")).to_have_text(["0", "3"])


@in_both_browsers
def test_a_zoom_ends_when_other_jobs_are_chosen(tmp_path, read):
    write_sweep(tmp_path, [{"overrides": [f"x={n}"], "curves": {"loss": [n + 1, n + 0.5, n]}} for n in range(12)])
    reader = read(tmp_path)
    reader.choose(0, 1)
    reader.zoom("#curves", (0.2, 1.9), (0.9, 0.4))
    reader.zoom("#parameters", (-0.4, 3), (3, 0))
    assert reader.ranges("#curves")[0][1] < 1 and reader.ranges("#parameters")[1][1] < 4
    assert reader.texts("tr.chosen td:first-child") == ["0", "1"]  # a drag chooses nothing
    reader.page.mouse.click(*reader.position("#curves", 0.5, 0.75))
    expect(reader.page.locator("tr.chosen td:first-child")).to_have_text(["1"])
    assert reader.ranges("#curves")[0][1] < 1  # what was clicked there is in view
    reader.page.click("#clear")
    reader.choose(10, 11)
    (first, last), (low, high) = reader.ranges("#curves")
    assert first <= 0 and last >= 2 and low < 10 and high > 12 and reader.ranges("#parameters")[1][1] > 11


def test_a_click_that_ends_the_zoom_is_about_the_curve_that_was_under_it(tmp_path, read):
    write_sweep(tmp_path, [{"curves": {"loss": [n + 1, n + 0.5, n]}} for n in range(3)])
    reader = read(tmp_path)
    reader.zoom("#curves", (0.2, 1.2), (0.9, 0.4))
    reader.page.mouse.move(*reader.position("#curves", 0.5, 0.75))
    reader.page.mouse.down()
    # As the second click of a double click does. A real one depends on how busy the machine is.
    reader.charts("#curves").evaluate("(it) => Plotly.relayout(it, {'yaxis.range': [0, 3]}).then(() => {})")
    reader.page.mouse.up()
    expect(reader.page.locator("tr.chosen td:first-child")).to_have_text(["0"])


@in_both_browsers
def test_colours_and_marks_have_a_key_and_log_ticks_are_whole(tmp_path, read):
    jobs = [
        {"overrides": [f"lr={0.02 + n * 0.025:.3f}"], "curves": {"loss": [0.3, 0.02 + n * 0.025]}}
        | {"trial": {"search": "s", "space": ["lr=tag(log,interval(0.02,0.3))"]}}
        for n in range(12)
    ]
    jobs[5]["status"] = "pruned"
    write_sweep(tmp_path, jobs, ["minimize"], ["loss"])
    reader = read(tmp_path)
    assert reader.key("#parameters") == ["●pruned", "●done", "★best"]
    assert reader.key("#timeline") == ["■best", "■done", "■pruned"]
    reader.page.check("#curves input")
    reader.page.check("#parameters input")
    for section, axis in [("#curves", "y"), ("#parameters", "y"), ("#parameters", "x")]:
        ticks = reader.charts(section).first.locator(f".{axis}tick").all_text_contents()
        assert ticks == ["0.02", "0.05", "0.1", "0.2"]
    reader.choose(1, 5)
    assert reader.key("#parameters") == ["●job 1: lr=0.045", "✕job 5: lr=0.145", "●others", "★best", "✕not done"]
    assert reader.key("#timeline") == ["■others", "■job 1", "■pruned"]


def test_a_long_curve_is_thinned_and_keeps_its_spike(tmp_path, read):
    write_sweep(tmp_path, [{"curves": {"loss": [99 if step == 7777 else 1 for step in range(20_000)]}}])
    reader = read(tmp_path)
    (curve,) = reader.points("#curves")
    assert len(curve) <= 1000 and curve >= {(0, 1), (7777, 99), (19_999, 1)}
    assert "thinned" in reader.texts("#curves .note")[0]
