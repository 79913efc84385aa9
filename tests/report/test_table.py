"""The table has the rows, orders and filters of `status`, and works by mouse and by keyboard."""

import itertools
import math
import shlex

from playwright.sync_api import expect

from ddp_launcher.results.means import average, choose_groups
from ddp_launcher.results.rows import SweepJobs, tabulate
from ddp_launcher.results.selection import View, choose_jobs
from report.reader import in_both_browsers
from report.stored_sweep import table_of, write_sweep

# As a user may write them in an override, with several spellings of some values.
VALUES = [
    *["adam", "adamw", "'adam'", '"adamw"', "Adam", "resnet18", "resnet101", "ViT", "alex", "a/b-c.d", "''", "'é 世'"],
    *["16", "160", "'16'", "16.0", "1.6e1", "+16", "016", "1_6", "-0.0", "0", "1", "0.001", "1e-3", ".001", "1E-3"],
    *[str(2**53), str(2**53 + 1), str(2**63), "1e20", str(10**20), "inf", "-inf", "nan", "NaN", "'nan'", "infinity"],
    *["true", "True", "'true'", "false", "null", "'null'", "'c, d'", r"c\,\ d", "'a,b'", "s3://bucket/a", "'a=b'"],
    *[r"'it\'s'", '"it\'s"', r"'a\b'", r"'ends\\'", "${lr}", "'${lr}'", "${oc.env:A,b}", "x_${lr}"],
    *["[]", "[1,2]", "[1, 2.0]", "[2,1]", "['1',2]", "[a,[b,1e-5]]", "['a',[b,0.00001]]", "[inf,nan,null]", "[a:b]"],
    *["{}", "{a:1,b:[x]}", "{b:[x], a:1.0}", "{a:2}"],
]


def jobs_in_status(sweep_dir, **options):
    results = tabulate([SweepJobs.read(sweep_dir, is_live=False)])
    return [row.record.job for row in choose_jobs(results, View(**options))]


def test_filters_and_orders_are_those_of_status(tmp_path, read):
    jobs = [{"overrides": [f"+x={value}", f"y={job % 2}"]} for job, value in enumerate(VALUES)]
    jobs[0]["config"] = jobs[2]["config"] = {"train": {"epochs": 10, "clip": None}}
    jobs += [{"overrides": ["~z"], "status": "failed", "failure": "12", "code": "1e3", "value": math.nan}]
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path, height=500)
    assert reader.jobs() == jobs_in_status(tmp_path)
    results = tabulate([SweepJobs.read(tmp_path, is_live=False)])
    others = ["x=a,b", "x=adam,16", "x=[1,2],true", "x=", "job=1", "job=1,4,70", "folder=1", "folder=1,2", "failure=12"]
    others += ["code=1e3", "code=1000", "status=failed", "status=fail", "best=false", "++x=16", "~z=true", "y=null"]
    others += ["train.epochs=10", "train.epochs=1", "train.clip=null"]
    for condition in [*(f"+x={value}" for value in VALUES), *others]:
        wanted = [row.record.job for row in choose_jobs(results, View(where=[condition]))]
        # As `status` prints overrides, and as they are typed.
        for text in dict.fromkeys([shlex.quote(condition), condition]):
            found = reader.page.evaluate("(text) => jobs.order.filter(parseFilter(jobs, text).matches)", text)
            assert found == wanted, text

    for text, wanted in [("x=adam", [0, 2]), ("x=adam y=1", []), ("job=1", [1]), ("adam", [0, 2, 4]), ("resn", [5, 6])]:
        reader.filter(text)
        assert reader.jobs() == wanted
    reader.filter("xx=1")
    assert reader.texts("#range") == ["xx is no column of the jobs"]
    for where, descending in itertools.product([[], ["y=1"]], [False, True]):
        reader.filter(" ".join(where))
        reader.sort("x")
        assert reader.jobs() == jobs_in_status(tmp_path, where=where, sort="x", descending=descending)


def test_the_filter_takes_what_the_page_prints_and_says_why_it_finds_nothing(tmp_path, read):
    paths = [f"/datasets/imagenet/processed/2024/{part}/shards/train/index.json" for part in ("v1", "v2")]
    jobs = [
        {"overrides": [f"lr={(job + 1) / 3e6}", f"path={paths[job // 59]}"], "value": {"accuracy": job / 60}}
        for job in range(60)
    ]
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path, height=500)
    lr, accuracy, path = (reader.column(name)[-1 if name == "path" else 1] for name in ("lr", "accuracy", "path"))
    assert (lr, accuracy, path) == ("6.66667e-7", "0.0166667", "…v2/…")
    filters = {
        (1,): [f"lr={lr}", "lr=6.66667e-07", f"lr = {lr}", f"accuracy={accuracy}", accuracy, "job 1"],
        (50, 51, 52, 53, 54): ["job=50-54", "jobs 50-54", "50-54", "job=50, 51-54", "job>=50 job<55"],
        (58, 59): ["accuracy>0.95", "accuracy > 0.95", "accuracy>=0.95 job!=57"],
        (1, 30): [f"accuracy={accuracy},0.5"],
        (59,): [f"path={path}", path, "job==59"],
    }
    for wanted, texts in filters.items():
        for text in texts:
            reader.filter(text)
            assert tuple(reader.jobs()) == wanted, text
    for text, hint in {
        "accuracy>95": "0 jobs: accuracy goes from 0 to 0.983333",
        "status=finished": "0 jobs: status has done",
        "acc>0.9": "acc is no column of the jobs",
        "job=1 accuracy>0.5": "0 jobs: none meets all these conditions",
        "adam": "0 jobs: no cell has adam. Try KEY=VALUE, KEY>NUMBER or a word",
    }.items():
        reader.filter(text)
        assert reader.texts("#range") == [hint]


def test_configs_sort_and_filter_by_the_numbers_of_their_jobs(app, read):
    jobs = [{"overrides": [f"lr={job // 5}", f"seed={job % 5}"], "value": job} for job in range(30)]
    jobs[29]["status"] = "failed"
    write_sweep(app.sweep_dir, jobs, mean_over=["seed"])
    reader = read(app.sweep_dir, height=700)
    reader.sort("jobs")
    in_status = [line.split()[0] for line in app.status("--mean-over", "seed", "--sort", "jobs").splitlines()[2:8]]
    assert reader.column("jobs") == in_status == ["0-4", "5-9", "10-14", "15-19", "20-24", "25-29"]
    for text in ("jobs=25-29", "jobs=27", "25-29", "status=4 done, 1 failed"):
        reader.filter(text)
        assert reader.column("jobs") == ["25-29"], text


@in_both_browsers
def test_a_narrow_window_shows_the_configs_of_seeds_that_were_swept_first(tmp_path, read):
    jobs = [
        {"overrides": [f"seed={seed}", f"optimizer={name}", f"learning_rate={lr}"], "curves": {"loss": [2, lr + seed]}}
        for seed, name, lr in itertools.product(range(20), ["adam", "sgd"], [0.001, 0.01])
    ]
    write_sweep(tmp_path, jobs, mean_over=["seed"])
    reader = read(tmp_path, width=375)
    assert (
        reader.column("jobs")[1] == "1, 5, … 77" and reader.page.locator("#rows td").first.bounding_box()["width"] < 150
    )
    assert "optimizer=adam" in reader.legend()[1] and "learning_rate=0.01" in reader.legend()[1]
    assert all(each.bounding_box()["width"] < 300 for each in reader.page.locator("#curves .legendtext").all())
    reader.filter("jobs=1, 5, … 77")
    assert reader.column("jobs") == ["1, 5, … 77"]


@in_both_browsers
def test_the_focus_stays_in_sight(tmp_path, read):
    jobs = [{"overrides": [f"key_number_{key}={job}" for key in range(5)], "curves": {"x": [1]}} for job in range(101)]
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path, width=375, height=500)
    page = reader.page
    page.focus("#next")
    for _ in range(2):
        page.keyboard.press("Enter")
        assert reader.focus() == "Next page" and reader.jobs() == [100]
    page.locator("#rows th button").last.focus()
    for heading in reversed(reader.texts("#rows th")[:-1]):
        page.keyboard.press("Shift+Tab")
        assert reader.focus() == heading
    reader.choose(100)
    page.press("#clear", "Enter")
    assert reader.focus().startswith("Filter")


def test_a_long_table_begins_with_the_best_and_configs_sort_as_in_status(tmp_path, read):
    jobs = [
        {"overrides": [f"lr={job // 2}", f"seed={job % 2}"], "value": job * 7 % 32, "peak_memory_mb": 100 + job}
        for job in range(32)
    ]
    jobs[1] |= {"status": "failed", "peak_gpu_memory_mb": 2000, "gpu_use_percent": 55}
    write_sweep(tmp_path, jobs, ["maximize"], mean_over=["seed"])
    reader = read(tmp_path, height=700)
    means = average(tabulate([SweepJobs.read(tmp_path, is_live=False)]), ["seed"])
    for view in (View(), View(sort="value"), View(sort="value", descending=True)):
        if view.sort:
            reader.sort("value")
        assert reader.column("lr") == [str(group.cells["lr"]) for group in choose_groups(means, view)]
        assert reader.column("status")[-1] == "1 done, 1 failed" + "why?"

    reader.page.get_by_label("32 jobs").click()
    in_status = [int(line.lstrip("* ").split()[0]) for line in table_of(tmp_path).splitlines()[2:12]]
    assert reader.jobs()[:10] == in_status and len(reader.jobs()) == 32
    reader.filter("job=1")
    usage = [reader.column(name) for name in ("peak_memory_mb", "peak_gpu_memory_mb", "gpu_use_percent")]
    assert usage == [["101"], ["2000"], ["55"]]


def test_a_filter_moves_to_the_table_that_has_its_key(tmp_path, read):
    jobs = [{"overrides": [f"lr={job // 2}", f"seed={job % 2}"], "value": job} for job in range(4)]
    write_sweep(tmp_path, jobs, mean_over=["seed"])
    reader = read(tmp_path, height=700)
    reader.page.locator("#filter").press_sequentially("seed=0 lr=1")
    assert reader.jobs() == [2] and reader.page.get_by_label("4 jobs").is_checked()
    reader.page.get_by_label("2 configs").click()
    assert reader.column("jobs") == ["0-1", "2-3"] and reader.page.input_value("#filter") == ""
    reader.filter("sed=0")
    assert reader.texts("#range") == ["sed is no column of the configs"]


@in_both_browsers
def test_rows_work_by_keyboard_and_their_text_can_be_selected(tmp_path, read, browser_name):
    jobs = [{"overrides": [f"net=name{job}"], "value": job} for job in range(4)]
    jobs[2] |= {"status": "failed", "failure": "it broke"}
    write_sweep(tmp_path, jobs)
    reader = read(tmp_path, height=900)
    page, headings = reader.page, len(reader.texts("#rows th"))

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.focus("#filter")
    press(*["Tab"] * headings, "Tab")
    expect(page.get_by_label("Compare job 0")).to_be_focused()
    press("Space", "End", "Enter", "ArrowUp", "Tab")
    assert reader.comparison()["net"] == ["name0", "name3"]
    press("Enter")
    expect(page.locator("details[open] summary")).to_be_focused()
    page.focus("#filter")
    press("Tab", "Enter", "Enter")
    assert reader.jobs() == [3, 2, 1, 0] and reader.texts("tr.chosen td:first-child") == ["3", "0"]
    assert reader.texts("th[aria-sort=descending]") == ["job"]
    page.locator("#comparison .copy").last.press("Enter")
    expect(page.locator("#comparison .copy").last).to_be_focused()
    page.click("#clear")
    expect(page.locator("#comparison")).to_be_hidden()

    cell = page.locator("#rows td:text-is('name1')")
    cell.scroll_into_view_if_needed()
    box = cell.bounding_box()
    page.mouse.move(box["x"] + 4, middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 4, middle, steps=3)
    page.mouse.up()
    assert page.evaluate("getSelection().toString()") == "name1" and not reader.texts("tr.chosen")
    if browser_name == "chromium":  # to Firefox, playwright sends a double click as two single ones
        page.locator("#rows td:text-is('name3')").dblclick(position={"x": 20, "y": 14})
        assert page.evaluate("getSelection().toString()") == "name3" and not reader.texts("tr.chosen")


def test_a_returned_number_that_is_also_logged_has_one_column(tmp_path, read):
    jobs = [{"overrides": [f"lr={n // 2}", f"seed={n % 2}"], "value": n, "curves": {"loss": [n]}} for n in range(4)]
    write_sweep(tmp_path, jobs)
    assert read(tmp_path).texts("#rows th") == ["job", "status", "lr", "seed", "loss", "seconds"]
    assert read(tmp_path, mean_over=["seed"]).texts("#rows th")[:7] == [
        "jobs",
        "status",
        "lr",
        "n",
        "loss",
        "loss.std",
        "seconds",
    ]
