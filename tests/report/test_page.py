"""The command, and the page as a whole: odd text, old and damaged sweeps, and 5,000 jobs."""

import random
import shutil
import sys
import time

import psutil
import pytest

from harness import HYDRA_DDP, ROOT
from report.reader import in_both_browsers
from report.stored_sweep import write_sweep


def test_the_command(app):
    def report(*options, code=0):
        return app.spawn([*HYDRA_DDP, "report", app.sweep_dir, *options]).wait(code).output

    assert "holds no sweep" in report(code=1)
    write_sweep(app.sweep_dir, [{"overrides": [f"seed={seed}"], "value": seed} for seed in range(2)])
    assert report().strip() == str(app.sweep_dir / "report.html")
    assert report("-o", "page.html", "--mean-over", "seed").strip() == str(app.folder / "page.html")
    page = (app.folder / "page.html").read_text()
    assert page.startswith("<!DOCTYPE html>") and '"over":["seed"]' in page
    assert "Did you mean seed?" in report("--mean-over", "sed", code=1)
    assert "Choose another file with -o" in report("-o", "missing/page.html", code=1)
    without_plotly = "import sys; sys.modules['plotly'] = None; from ddp_launcher.cli.main import main; main()"
    output = app.spawn([sys.executable, "-c", without_plotly, "report", app.sweep_dir]).wait(1).output
    assert "pip install plotly" in output


def test_no_script_has_a_lookbehind():
    """Before version 16.4, Safari would run none of the page."""
    scripts = "".join(path.read_text() for path in (ROOT / "ddp_launcher/report/html/scripts").glob("*.js"))
    assert scripts and "(?<=" not in scripts and "(?<!" not in scripts


@in_both_browsers
def test_users_text_stays_text(tmp_path, read):
    texts = ["</script><script>ran=1", "<img src=x onerror=ran=1>", "<b>&amp;</b>", "<!--", "$data %{x}"]
    jobs = [
        {"overrides": [f"x='{text}'", "all='<i>'", f"seed={2**63 + job}"], "value": text, "curves": {"<u>": [job]}}
        for job, text in enumerate(texts)
    ]
    jobs[4] |= {"status": "failed", "failure": "<i>", "devices": ["<u>"], "config": {"__proto__": "<i>"}}
    write_sweep(tmp_path, jobs, ["minimize"], ["<u>"])
    reader = read(tmp_path)
    assert reader.column("x") == texts and reader.column("value") == [*texts[:4], ""]
    assert reader.column("seed")[1] == str(2**63 + 1)
    assert "<i>" in reader.texts("#shared")[0] and reader.texts("#curves figcaption") == ["<u>"]
    assert ("x", "<u>") in reader.axes() and {"<b>&amp;</b>", "<!--"} <= set(reader.texts("#parameters .xtick"))
    assert f"x = {texts[0]}" in reader.hover(reader.page.locator("#parameters .point").first)
    reader.choose(1, 2)
    assert reader.comparison()["x"] == texts[1:3]
    assert reader.charts("#timeline").locator(".ytick").first.text_content().startswith("device <u>")
    assert not reader.texts("img, i, u") and reader.page.evaluate("typeof ran") == "undefined"


@pytest.mark.parametrize("kind", ["no jobs", "format_1", "format_1_search"])
def test_empty_and_released_sweeps_open(tmp_path, read, kind):
    if kind == "no jobs":
        write_sweep(tmp_path, [], ["minimize"] * 2)
    else:
        target = tmp_path / ".ddp/jobs" if kind == "format_1" else tmp_path
        shutil.copytree(ROOT / "tests/core" / kind, target, dirs_exist_ok=True)
    reader = read(tmp_path)
    count = 0 if kind == "no jobs" else 3
    assert reader.jobs() == list(range(count)) and reader.charts("#timeline").locator(".bars .point").count() == count
    assert reader.texts("#answer h2")[0].startswith("Best among") == (kind == "format_1_search")
    assert len(reader.points("#curves")) == (kind == "format_1_search")


def test_a_damaged_record_is_named_and_odd_values_are_shown(tmp_path, read):
    odd = {"value": 10**400, "curves": {"\ud800": [1, 2]}}
    write_sweep(tmp_path, [{"value": 1}, {"value": 2}, odd], ["minimize"])
    (damaged := tmp_path / ".ddp/jobs/0.json").write_text("{")
    reader = read(tmp_path)
    assert reader.texts("#warnings p") == [f"{damaged} is damaged, so its job is missing here, and may be the best."]
    assert "whose records are readable: job 1," in reader.texts("#answer h2")[0]
    assert reader.column("value")[0] == "2" and reader.page.get_by_title(str(10**400)).count() == 1
    assert len(reader.points("#curves")) == 1


def test_5000_jobs(tmp_path, read):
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
    write_sweep(tmp_path, jobs, ["minimize"], ["val_loss"])

    def measure(name, action):
        def browser_cpu_s():
            return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children(recursive=True))

        before = time.monotonic(), time.process_time(), browser_cpu_s()
        result = action()
        wall, python, browser = (
            time.monotonic() - before[0],
            time.process_time() - before[1],
            browser_cpu_s() - before[2],
        )
        print(f"{name}: {wall:.2f} s; CPU of Python {python:.2f} s, of the browser {browser:.2f} s")
        return result

    reader = measure("write and open", lambda: read(tmp_path, height=900))
    print(f"{len(reader.page.content()) / 1e6:.1f} MB")
    actions = {
        "draw the curves": lambda: None,
        "filter": lambda: reader.filter("net=a depth=3"),
        "clear the filter": lambda: reader.filter(""),
        "sort": lambda: reader.sort("job"),
        "turn the page": lambda: reader.page.click("#next"),
        "choose a job": lambda: reader.page.click("#rows td"),
    }
    for name, action in actions.items():
        measure(name, lambda action=action: (action(), reader.charts("#curves")))
    assert reader.jobs() == list(range(100, 200)) and reader.texts("#range") == ["101\N{EN DASH}200 of 5,000 jobs"]
    reader.page.set_viewport_size({"width": 1300, "height": 2400})
    measure("draw all other charts", lambda: reader.charts("main"))
    assert reader.charts("#parameters").first.locator(".point").count() == 5000
    assert reader.charts("#timeline").locator(".bars .point").count() == 5000
