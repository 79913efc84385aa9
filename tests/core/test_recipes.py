"""docs/recipes.md, block by block. The recipes that need other libraries are in tests/frameworks."""

import csv
import json
import re
import signal

import pytest
from omegaconf import OmegaConf

from ddp_launcher import load_results
from harness import wait_until
from manual import LUCK, Reader


@pytest.fixture
def reader(app):
    reader = Reader(app)
    reader.follow("Setup")
    return reader


def hold_slow_jobs(app):
    """The page's pause gives a reader time to act. Here a slow job waits in epoch 3 instead, for the file `go`."""
    script, pause = app.folder / "train.py", "time.sleep(cfg.pause_s)"
    gate = "while cfg.pause_s and epoch == 3 and not Path('go').exists(): time.sleep(0.01)"
    assert pause in script.read_text()
    script.write_text(script.read_text().replace(pause, gate))


def logged_steps(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line)["step"] for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_compare_methods_over_seeds_and_free_the_disk(app, reader):
    reader.follow("Compare methods over seeds")
    means = list(csv.DictReader((app.folder / "means.csv").read_text().splitlines()))
    assert [(row["optimizer"], row["n"]) for row in means] == [("SGD", "5"), ("Adam", "5"), ("RMSprop", "5")]
    assert (app.folder / "compare/report.html").is_file()
    reader.follow("Results", "docs/results.md")

    jobs = load_results(app.folder / "compare")
    reader.follow("Free the disk")
    best = sorted(jobs, key=lambda job: job["val_loss"])[:2]
    assert {path.parent.name for path in app.folder.rglob("last.pt")} == {job["folder"] for job in best}
    assert load_results(app.folder / "compare") == jobs


def test_search_then_confirm_the_winner(app, reader):
    reader.varying = LUCK
    reader.follow("Search, then confirm the winner")
    jobs = load_results(app.folder / "search")
    assert (jobs[0]["optimizer"], jobs[0]["lr"], jobs[0]["status"]) == ("SGD", 0.1, "done")
    assert {job["status"] for job in jobs[:12]} <= {"done", "pruned"}
    assert len(jobs) in (18, 21)  # the config's own values may be among the best two
    winner = OmegaConf.load(app.folder / "search/optimization_results.yaml")
    runs = [jobs[number] for number in winner.best_jobs]
    assert [job["seed"] for job in runs] == [100, 101, 102]
    assert winner.best_value == pytest.approx(sum(job["val_loss"] for job in runs) / 3)
    assert winner.interval[0] < winner.best_value < winner.interval[1]


def test_the_readmes_three_commands(reader):
    reader.varying = LUCK
    reader.follow("hydra-ddp-launcher", "README.md")


def test_make_a_papers_table(app, reader):
    reader.varying = LUCK
    reader.follow("Make a paper's table")
    winners = [job for job in load_results(app.folder / "paper") if job["best"]]
    latex = (app.folder / "table.tex").read_text()
    for optimizer in ("SGD", "Adam"):
        (row,) = (line for line in latex.splitlines() if line.startswith(f"{optimizer} &"))
        for noise, shown in zip((0.5, 2), re.findall(r"([\d.]+) \$\\pm", row), strict=True):
            errors = [job["test_error"] for job in winners if (job["optimizer"], job["noise"]) == (optimizer, noise)]
            last_digit = 10 ** -len(shown.partition(".")[2])
            assert len(errors) == 3 and float(shown) == pytest.approx(sum(errors) / 3, abs=last_digit)


def test_run_an_ablation(reader):
    reader.varying = [r"[-+](?=\d)"]  # the sign of a difference near zero
    reader.follow("Run an ablation")
    intervals = re.findall(r"^(\w+) .* \[(\S+), (\S+)\]", reader.output, re.MULTILINE)
    assert {part: float(low) < 0 < float(high) for part, low, high in intervals} == {"bias": True, "momentum": False}


def test_leave_a_sweep_running(app, reader):
    app.sweep_dir = app.folder / "night"
    hold_slow_jobs(app)

    def look_in(command):
        wait_until(lambda: (job := app.records()[0])["step"] == 3 and job["peak_memory_mb"])
        reader.run(command)

    def watch(command):
        wait_until(lambda: app.statuses() == ["running", "running", "waiting"], "the resize")
        reader.run(command, meanwhile=lambda _: app.touch("go"))

    reader.follow("Leave a sweep running", steps={"hydra-ddp status night\n": look_in, "hydra-ddp status": watch})
    assert app.statuses() == ["done"] * 3


def test_resume_from_a_checkpoint(app, reader):
    app.sweep_dir = app.folder / "long"
    hold_slow_jobs(app)

    def press_ctrl_c(process):
        wait_until(lambda: 3 in logged_steps(app.sweep_dir / "1") and app.statuses()[0] == "done")
        process.send_signal(signal.SIGINT)

    def interrupt(command):
        reader.run(command, 128 + signal.SIGINT, press_ctrl_c)

    reader.follow("Resume from a checkpoint", steps={"hydra-ddp run": interrupt})
    whole, resumed = app.records()
    assert (whole["attempts"], resumed["attempts"]) == (1, 2)
    assert resumed["metrics"] == whole["metrics"]
    assert logged_steps(app.sweep_dir / "1") == list(range(20))


def test_find_a_hang(app, reader):
    app.sweep_dir = app.folder / "slow"
    lines = (app.folder / "train.py").read_text().splitlines()
    pause = f"train.py:{lines.index('        time.sleep(cfg.pause_s)') + 1}"

    def look_in(command):
        wait_until(lambda: app.records()[0]["stall"] == f"ranks 0,1 are at {pause}", "the stall")
        reader.run(command)

    failing = "hydra-ddp run --nproc-per-node 2 -o hang train.py"
    reader.follow("Find a hang", steps={"hydra-ddp status": look_in, failing: lambda command: reader.run(command, 1)})
    assert app.statuses() == ["cancelled"]
    barrier = lines.index("        if dist.get_rank() == 0:") + 2
    assert f"rank 0 waits in barrier at train.py:{barrier};" in (app.folder / "hang/0/failure.txt").read_text()
