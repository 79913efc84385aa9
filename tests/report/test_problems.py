"""A failed, retried or stalled row leads to its cause."""

from playwright.sync_api import expect

from report.stored_sweep import write_sweep


def follow(reader, job, link):
    """Clicks a link in the job's row, and returns the text that this brings onto the screen."""
    reader.row(job).get_by_role("link", name=link).click()
    expect(target := reader.page.locator("summary:target")).to_be_in_viewport()
    expect(body := target.locator("+ div")).to_be_visible()
    return f"{target.text_content()}\n{body.text_content()}"


def test_a_running_sweep_with_failures_and_retries(app, read):
    top = """
        from ddp_launcher import log_metrics

        def load_weights():
            raise RuntimeError("Error(s) in loading state_dict:\\n" + "missing.key, " * 1000 + "the.last.key")

        def read_train():
            raise ValueError("<b>no data</b>")

        def read_test():
            raise ValueError("<b>no data</b>")

        def flaky():
            if ATTEMPT == 0:
                raise OSError("the disk is away")

        def wait():
            note()
            wait_for("go")
    """
    task = """
        log_metrics({"loss": JOB + 0.5}, step=0)
        [load_weights, read_train, read_test, read_train, flaky, wait, print][JOB]()
    """
    run = app.write(task, top=top).start("+x=range(7)", n_jobs=1, max_restarts=1)
    app.wait_for_notes(1)
    reader = read(app.sweep_dir, is_live=True, height=800)
    app.touch("go")
    run.wait(1)
    assert "still running" in reader.texts("#written")[0]
    assert reader.texts("#rows .dotted") == [*["failed"] * 4, "done", "running", "waiting"]

    assert all(part in follow(reader, 0, "why?") for part in ("in load_weights", "missing.key, " * 1000, "last.key"))
    train, test = follow(reader, 3, "why?"), follow(reader, 2, "why?")
    assert train.startswith("jobs 1, 3 failed rank 0 raised ValueError: <b>no data</b>") and "in read_train" in train
    assert test.startswith("job 2 failed") and "in read_test" in test
    retried = follow(reader, 4, "retried")
    assert retried.startswith("job 4 retried rank 0 raised OSError: the disk is away") and "in flaky" in retried
    reader.page.go_back()
    expect(reader.row(4)).to_be_in_viewport()
    expect(reader.row(4).get_by_role("link")).to_be_focused()

    reader.page.locator("#timeline").scroll_into_view_if_needed()
    bars = reader.charts("#timeline").locator(".bars .point")
    assert bars.count() == 11 and reader.texts("#timeline .ytick")[0].startswith("slot 0 · ")
    assert sorted(reader.texts("#timeline .bartext")) == list("00112233445")
    title, cause, *_ = reader.hover(bars.nth(8))
    assert title.startswith("job 4, attempt 1 of 2, failed") and cause == "rank 0 raised OSError: the disk is away"


def test_hangs_lead_to_their_ranks_lines(tmp_path, read):
    stall = "rank 1 waits for rank 0, which is at train.py:9"
    jobs = [{"status": "failed", "failure": f"error {job}"} for job in range(25)]
    jobs += [{"status": "failed", "failure": "deadlock: ranks 0 and 1"}, {"status": "running", "stall": stall}]
    jobs[26]["step"] = 7
    write_sweep(tmp_path, jobs)
    blocks = [f'  Rank {rank}:\n    File "train.py", line {17 + rank}, in main\n      wait()\n' for rank in range(2)]
    (tmp_path / "25").mkdir()
    (tmp_path / "25/failure.txt").write_text(report := "Job 25 failed: deadlock: ranks 0 and 1\n" + "".join(blocks))
    reader = read(tmp_path, is_live=True, height=800)
    assert reader.texts("#totals [href='#problems']") == ["1 stalled"] and stall in follow(reader, 26, "stalled")
    assert reader.column("step")[25:] == ["", "7"]
    assert reader.texts("#winners p") == [f"1 job stalled: {stall} Details"]
    assert report in follow(reader, 25, "why?")
    assert reader.page.locator("details:visible").count() == 21
    reader.page.get_by_role("button", name="Show all 27").click()
    assert reader.page.locator("details:visible").count() == 27
    assert "hydra-ddp stacks" in follow(reader, 26, "stalled")
    assert "was killed while" in follow(read(tmp_path, height=800), 26, "stalled")
