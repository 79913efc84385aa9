"""The timeline shows every attempt, and every device or slot that the sweep could have used."""

import pytest
from playwright.sync_api import expect

from report.reader import in_both_browsers
from report.stored_sweep import job, write_sweep


def test_idle_time_at_the_end_is_told_apart(tmp_path, read):
    write_sweep(tmp_path, [job((start, seconds, "done", "")) for start, seconds in [(0, 8), (0, 1), (1, 1)]])
    reader = read(tmp_path, height=500)
    assert reader.texts(".card:last-child > *") == ["Duration", "8.0s", "63% busy"]
    assert "100% busy until the last attempt started, and 63% overall" in reader.texts("#timeline .note")[0]


@pytest.mark.parametrize(("setting", "lane"), [({"devices": "[0,1,2,3]"}, "device"), ({"n_jobs": 4}, "slot")])
def test_two_jobs_keep_half_of_four_places_busy(app, read, setting, lane):
    app.write("touch(str(JOB)), wait_for('0', '1')").run("+x=0,1", lock_devices=False, **setting)
    reader = read(app.sweep_dir)
    names, shares = zip(*(each.split(" · ") for each in reader.lanes()), strict=True)
    assert names == tuple(f"{lane} {number}" for number in range(4)) and shares[2:] == ("0%", "0%")
    assert 25 <= int(reader.texts("#totals a")[0].removesuffix("% busy")) <= 50


@in_both_browsers
def test_a_requeue_onto_other_hosts(tmp_path, read):
    first, second = ["n9:0", "n10:0"], ["n10:0", "n11:0"]
    requeued = job((0, 60, "interrupted", first), (3660, 40, "done", second, 3650))
    requeued["attempt_log"][1]["free_devices"] = ["n11:1"]
    write_sweep(tmp_path, [requeued, job((0, 30, "done", ["n9:1"]))])
    reader = read(tmp_path)
    shares = {"n9:0": 100, "n9:1": 50, "n10:0": 100, "n11:0": 100, "n11:1": 0}
    assert reader.lanes() == [f"device {name} · {share}%" for name, share in shares.items()]
    assert "requeue, which is cut out: 1h00m" in reader.texts("#timeline .note")[0]
    assert reader.key("#timeline") == ["■done", "■interrupted"]
    bars = reader.page.locator("#timeline .bars .point").all()
    assert sorted(reader.hover(bar)[0] for bar in bars) == [
        *["job 0, attempt 1 of 2, interrupted, 60 s"] * 2,
        *["job 0, attempt 2 of 2, done, 40 s"] * 2,
        "job 1, done, 30 s",
    ]


def test_cpu_jobs_on_several_hosts(tmp_path, read):
    places = [(0, 10, ["a", "b"]), (0, 5, ["b"])]
    write_sweep(tmp_path, [job((start, length, "done", ""), hosts=hosts, n_jobs=3) for start, length, hosts in places])
    assert read(tmp_path).lanes() == ["a slot 0 · 100%", "b slot 0 · 50%", "b slot 1 · 100%", "spare slot 0 · 0%"]


@in_both_browsers
def test_short_and_killed_attempts_can_be_seen(tmp_path, read):
    retried = job((0, 0.5, "failed", "0"), (0.5, 9000, "done", "0"))
    write_sweep(tmp_path, [retried, job((9999, None, "running", "1", 9998))])
    reader = read(tmp_path)
    marks = reader.charts("#timeline").locator(".scatterlayer .point").all()
    assert [mark.evaluate("(it) => getComputedStyle(it).strokeWidth") for mark in marks] == ["3px"] * 2
    for second, lane, title in [(0.25, 0, "job 0, attempt 1 of 2, failed, 0.5 s"), (9000.5, 1, "job 1, killed")]:
        x, y = reader.position("#timeline", second / 3600, lane)
        reader.page.mouse.move(x + (1 if lane == 0 else -1), y)
        expect(reader.page.locator("#tip")).to_contain_text(title)
