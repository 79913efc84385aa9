"""The page of `hydra-ddp report`, in a real browser."""

import math
import random
import shutil
import sys
import time

import pytest

from harness import HYDRA_DDP, ROOT, wait_until
from report.stored_sweep import write_sweep


def report(app, *options, code=0):
    return app.spawn([*HYDRA_DDP, "report", app.sweep_dir, *options]).wait(code).output


def show(app, browser):
    assert report(app).strip() == str(app.sweep_dir / "report.html")
    browser.open(app.sweep_dir / "report.html")


def column(browser, name):
    return browser.texts(f"td:nth-child({browser.texts('th').index(name) + 1})")


def points(browser, section):
    """For each plot of the section that has been drawn."""
    pairs = "it.data.flatMap((trace) => trace.x.map((x, at) => [x, trace.y[at]]))"
    found = browser.each(f"{section} .js-plotly-plot", pairs)
    return [{(x, y) for x, y in plot if y is not None} for plot in found]


def test_a_finished_search(app, browser):
    jobs = [
        {"overrides": ["lr=0.1", "net=a"], "curves": {"loss": [20, 10]}},
        {"overrides": ["lr=0.001", "net=b"], "curves": {"loss": [12, 9]}},
        {"overrides": ["lr=0.01", "net=a"], "curves": {"loss": [30]}, "status": "pruned"},
        {"overrides": ["lr=1", "net=b"], "curves": {"loss": [40, math.nan]}},
    ]
    write_sweep(app.sweep_dir, jobs, ["minimize"], ["loss"])
    show(app, browser)
    assert (
        browser.texts(".card")[0]
        == "Best among the 2 jobs that ran to their end: job 1, with the lowest loss" + "9" + "lr=0.001 net=b"
    )
    assert browser.texts("#about")[0].endswith("no plain number: 1 job")
    assert browser.texts("th") == ["job", "status", "lr", "net", "loss", "seconds"]
    assert column(browser, "job") == list("1023") and browser.texts("tr.best td:first-child") == ["1"]
    for order in (["9", "10", "30", "nan"], ["30", "10", "9", "nan"]):
        browser.click("th[title=loss]")
        assert column(browser, "loss") == order

    assert points(browser, "#curves") == [{(0, 20), (1, 10), (0, 12), (1, 9), (0, 30), (0, 40)}]
    assert len(browser.texts("#curves path.js-line")) >= 2
    assert browser.texts("#parameters figcaption") == ["lr", "net", "job"]
    assert points(browser, "#parameters")[0] == {(0.1, 10), (0.001, 9), (0.01, 30)}
    assert browser.each("#parameters .chart", "it.layout.xaxis.type") == ["log", "linear", "linear"]
    assert len(browser.texts("#parameters .point")) == 9
    assert browser.each("#failures", "it.hidden") == [True]

    browser.click("#parameters .trace:last-child .point")  # the best lies on top
    assert wait_until(lambda: browser.texts("tr.selected td:first-child"), timeout_s=20) == ["1"]
    browser.click("tr.selected")
    assert not browser.texts("tr.selected")
    browser.type("#filter", "done net=a")
    assert column(browser, "job") == ["0"]
    wait_until(lambda: points(browser, "#curves") == [{(0, 20), (1, 10)}], timeout_s=20)


def test_the_timeline_counts_shared_time_once(app, browser):
    spans = [(["2", "10"], 0, 4), (["2"], 2, 4), (["10"], 8, 2)]
    jobs = [{"devices": devices, "started_at": 1e9 + start, "seconds": seconds} for devices, start, seconds in spans]
    write_sweep(app.sweep_dir, [*jobs, {"status": "waiting", "attempts": 0, "started_at": None, "seconds": None}])
    show(app, browser)
    assert browser.texts("#timeline .ytick") == ["device 2 · 60%", "device 10 · 60%"]
    assert len(browser.texts("#timeline .point")) == 4
    assert browser.texts(".card")[-1] == "Busy" + "60%" + "of 10.0s; 63% until the last job started"


def test_a_running_sweep_with_failures(app, browser):
    task = """
        log_metrics({"loss": JOB + 0.5})
        if JOB < 2:
            raise ValueError("<b>no data</b>")
        note()
        wait_for("go")
    """
    run = app.write(task, top="from ddp_launcher import log_metrics").start("+x=range(4)", n_jobs=1)
    app.wait_for_notes(1)
    show(app, browser)
    app.touch("go")
    run.wait(1)
    assert "still running" in browser.texts("#about")[0]
    assert column(browser, "status") == ["failed", "failed", "running", "waiting"]
    assert points(browser, "#curves") == [{(0, 0.5), (0, 1.5), (0, 2.5)}]
    assert browser.texts("#timeline .ytick")[0].startswith("slot 0 · ")
    (cause,) = browser.texts("#failures summary")
    assert cause.startswith("jobs 0, 1 ") and "ValueError: <b>no data</b>" in cause
    browser.click("#failures summary")
    assert "Traceback" in browser.each("#failures", "it.innerText")[0]


def test_overrides_and_values_stay_text(app, browser):
    texts = ["</script><script>ran=1", "<img src=x onerror=ran=1>", "<b>&amp;</b>", "<!--", "$data %{x}"]
    jobs = [
        {"overrides": [f"x='{text}'", "all='<i>'", f"seed={2**63 + job}"], "value": text, "curves": {"<u>": [job]}}
        for job, text in enumerate(texts)
    ]
    write_sweep(app.sweep_dir, jobs, ["minimize"], ["<u>"])
    show(app, browser)
    assert column(browser, "x") == column(browser, "value") == texts
    assert column(browser, "seed")[1] == str(2**63 + 1)
    assert "all='<i>'" in browser.texts("#about")[0] and browser.texts("#curves figcaption") == ["<u>"]
    assert {"<b>&amp;</b>", "<!--"} <= set(browser.texts("#parameters .xtick"))
    browser.click("#parameters .trace:last-child .point")
    assert f"x = {texts[0]}" in wait_until(lambda: browser.texts(".hovertext"), timeout_s=20)[0]
    assert not browser.texts("img, i, u") and browser.evaluate("typeof ran") == "undefined"


@pytest.mark.parametrize("kind", ["no jobs", "format 1", "two objectives"])
def test_other_sweeps_open(app, browser, kind):
    if kind == "format 1":
        shutil.copytree(ROOT / "tests/core/format_1", app.sweep_dir / ".ddp/jobs")
    else:
        values = [] if kind == "no jobs" else [[1, 2], [2, 1], [3, 3]]
        write_sweep(app.sweep_dir, [{"value": value} for value in values], ["minimize"] * 2)
    show(app, browser)
    assert column(browser, "job") == ([] if kind == "no jobs" else list("012"))
    assert browser.texts("tr.best td:first-child") == (list("01") if kind == "two objectives" else [])


def test_a_damaged_record_is_named_and_odd_values_are_shown(app, browser):
    odd = {"value": 10**400, "curves": {"\ud800": [1, 2]}}
    write_sweep(app.sweep_dir, [{"value": 1}, {"value": 2}, odd], ["minimize"])
    (damaged := app.sweep_dir / ".ddp/jobs/0.json").write_text("{")
    show(app, browser)
    assert browser.texts("#damage p") == [f"{damaged} is damaged, so its job is missing here, and may be the best."]
    assert browser.texts(".card")[0].count("whose records are readable: job 1,") == 1
    assert column(browser, "value") == ["2", str(10**400)]


def test_a_long_curve_is_thinned_and_keeps_its_spike(app, browser):
    write_sweep(app.sweep_dir, [{"curves": {"loss": [99 if step == 7777 else 1 for step in range(20_000)]}}])
    show(app, browser)
    (curve,) = points(browser, "#curves")
    assert len(curve) <= 1000 and curve >= {(0, 1), (7777, 99), (19_999, 1)}
    assert "thinned" in browser.texts("#curves .note")[0]


def test_5000_jobs(app, browser):
    """Prints its times, which `pytest -s` shows."""
    draw = random.Random(0).random
    jobs = [
        {
            "overrides": [f"lr={10 ** (-5 * draw())}", f"depth={job % 7}", f"net={'abc'[job % 3]}"],
            "curves": {name: [draw() / (step + 1) for step in range(30)] for name in ("loss", "val_loss")},
            "devices": [str(job % 8)],
            "started_at": 1e9 + job // 8,
        }
        for job in range(5000)
    ]
    write_sweep(app.sweep_dir, jobs, ["minimize"], ["val_loss"])
    page = app.sweep_dir / "report.html"
    actions = {
        "write": lambda: report(app),
        "open": lambda: browser.open(page),
        "sort": lambda: browser.click("th[title=job]"),
        "turn the page": lambda: browser.click("#next"),
        "select a job": lambda: browser.click("td"),
    }
    for name, action in actions.items():
        start = time.monotonic()
        action()
        print(f"{name}: {time.monotonic() - start:.2f} s")
    print(f"{page.stat().st_size / 1e6:.1f} MB")
    assert column(browser, "job") == [str(job) for job in range(100, 200)]
    assert browser.texts("#range") == ["101\N{EN DASH}200 of 5000"]
    assert len(points(browser, "#parameters")[0]) == 5000
    assert browser.evaluate("document.querySelectorAll('#timeline .point').length") == 5000


def test_output_file_and_errors(app):
    assert "holds no sweep" in report(app, code=1)
    write_sweep(app.sweep_dir, [{}])
    assert report(app, "-o", "page.html").strip() == str(app.folder / "page.html")
    assert (app.folder / "page.html").read_text().startswith("<!DOCTYPE html>")
    assert "Choose another file with -o" in report(app, "-o", "missing/page.html", code=1)
    without_plotly = "import sys; sys.modules['plotly'] = None; from ddp_launcher.cli.main import main; main()"
    output = app.spawn([sys.executable, "-c", without_plotly, "report", app.sweep_dir]).wait(1).output
    assert "pip install 'hydra-ddp-launcher[report]'" in output
