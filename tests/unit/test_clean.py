"""`hydra-ddp clean`"""

import argparse
import contextlib
import json
import os

import pytest

from ddp_launcher.cli import clean as command
from ddp_launcher.errors import LauncherError
from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.lock import holding_lock
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import write_record
from ddp_launcher.store.sweep_info import SweepInfo, write_info

RAN_AT = 1e9
KEPT = [
    ".ddp/rerun.json",
    ".hydra/config.yaml",
    "console/earlier_metrics.jsonl",
    "train.log",
    "metrics.jsonl",
    "logs/v0/metrics.csv",
    "wandb/offline-run/files/requirements.txt",
    "mlruns/0/a1/params/lr",
    "mlflow.db",
    "test_results.json",
]


@pytest.fixture
def sweep(tmp_path):
    jobs_dir(tmp_path / "sweep").mkdir(parents=True)
    write_info(tmp_path / "sweep", SweepInfo(cwd=str(tmp_path), directions=["minimize"]))
    return tmp_path / "sweep"


def add(sweep, job, value=None, status="done", folder=None, overrides=None, **fields):
    record = JobRecord(
        f"{job}-{fields.get('run', 1)}",
        job,
        overrides or [f"x={job}"],
        "",
        folder or str(job),
        JobStatus(status),
        attempts=1,
        **fields,
    )
    record.value = value
    attempt = {"launched_at": None, "started_at": RAN_AT - 5, "seconds": 10, "status": status}
    record.attempt_log = [{**attempt, "failure": None, "devices": [], "hosts": []}]
    write_record(sweep, record)
    for name in [*KEPT, "checkpoints/model.pt"]:
        (path := sweep / record.folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(path)


def write(path, at=RAN_AT):
    path.write_text("x: 1")
    os.utime(path, (at, at))


def clean(sweep, *words):
    command.add_arguments(parser := argparse.ArgumentParser())
    command.execute(parser.parse_args([str(sweep), *words]))
    return sorted(os.path.relpath(path.parent.parent, sweep) for path in sweep.parent.glob("**/model.pt"))


def test_it_lists_without_yes_and_keeps_the_best_and_what_describes_the_others(sweep, capsys):
    for job, value in enumerate([3, 1, 2]):
        add(sweep, job, value)
    add(sweep, 3, status="pruned")
    assert clean(sweep, "--keep", "2") == ["0", "1", "2", "3"]
    assert "Job 0 in 0: 4 bytes, model.pt" in (output := capsys.readouterr().out) and "this frees 8 bytes" in output
    assert clean(sweep, "--keep", "2", "--yes") == ["1", "2"]
    assert all((sweep / job / name).exists() for job in "03" for name in KEPT)
    assert clean(sweep, "--keep", "1", "--sort", "value", "--descending", "--yes") == []  # job 0 has lost its file


def test_all_repeats_of_the_best_config_stay(sweep):
    write_info(sweep, SweepInfo(directions=["minimize"], mean_over=["seed"]))
    for job, (x, seed, value) in enumerate([(0, 0, 1), (0, 1, 9), (1, 0, 3), (1, 1, 4)]):
        add(sweep, job, value, overrides=[f"x={x}", f"seed={seed}"])
    assert clean(sweep, "--keep", "1", "--yes") == ["2", "3"]


def test_a_config_with_an_unfinished_repeat_stays_since_it_may_yet_win(sweep):
    write_info(sweep, SweepInfo(directions=["minimize"], mean_over=["seed"]))
    for job, value in enumerate([1, None, 3, 3, 4, 4]):
        add(sweep, job, value, "done" if value else "interrupted", overrides=[f"x={job // 2}", f"seed={job % 2}"])
    assert clean(sweep, "--keep", "1", "--yes") == ["0", "1", "2", "3"]


def test_sorting_by_the_objectives_last_value_spares_a_winner_by_its_best_value(sweep):
    write_info(sweep, SweepInfo(directions=["minimize"], metrics=["loss"], objective="best"))
    for job, curve in enumerate([[1, 9], [3, 2], [4, 4]]):
        add(sweep, job, metrics={"loss": curve[-1]})
        lines = (json.dumps({"step": step, "_attempt": 1, "loss": loss}) for step, loss in enumerate(curve))
        (sweep / f"{job}/metrics.jsonl").write_text("\n".join(lines) + "\n")
    assert clean(sweep, "--keep", "1", "--sort", "loss", "--yes") == ["0", "1"]


def test_the_whole_pareto_front_stays(sweep):
    write_info(sweep, SweepInfo(directions=["minimize"] * 2))
    for job, values in enumerate([[1, 3], [4, 4], [3, 1]]):
        add(sweep, job, values)
    assert clean(sweep, "--keep", "1", "--yes") == ["0", "2"]


@pytest.mark.parametrize(
    "metric, values, words, text",
    [
        ("acc", [0.5, 0.5], ["--sort", "acc"], "Add --descending"),
        ("acc", [0.5, 0.5], ["--sort", "value"], "Add --descending"),
        ("acc", [0.5, 7], [], "job 1 has no objective: it returned"),
        ("misspelt", [None, None], [], "job 0 has no objective"),
        ("acc", ["tensor(9.)", "tensor(10.)"], ["--sort", "value", "--descending"], "no job has a number"),
    ],
)
def test_an_order_that_would_lose_the_winner_deletes_nothing(sweep, metric, values, words, text):
    write_info(sweep, SweepInfo(directions=["maximize"], metrics=[metric], objective="auto"))
    for job, value in enumerate(values):
        add(sweep, job, value, metrics={"acc": 0.5})
    with pytest.raises(LauncherError, match=text):
        clean(sweep, "--keep", "1", "--yes", *words)
    assert len(list(sweep.glob("**/model.pt"))) == 2


@pytest.mark.parametrize("is_live", [False, True])
def test_jobs_that_run_or_may_run_again_keep_their_checkpoints(sweep, is_live):
    for job, status in enumerate(["done", "running", "interrupted", "waiting", "pruned", "cancelled"]):
        add(sweep, job, 1, status, run=2)
    add(sweep, 6, status="failed", run=1)
    add(sweep, 7, status="pruned", run=1)
    with holding_lock(sweep) if is_live else contextlib.nullcontext():
        assert clean(sweep, "--keep", "1", "--yes") == ["0", "1", "2", "3", "5", "6"] + ["7"] * is_live


def test_links_and_other_peoples_files_are_left_alone(sweep, tmp_path):
    add(sweep, 0, 0)
    add(sweep, 1, 1, folder="../outside")
    (sweep / "2").symlink_to(tmp_path / "outside")
    add(sweep, 2, 2)
    add(sweep, 3, 3, found_files=["checkpoints"])
    add(sweep, 4, 4)
    (sweep / "4/data").symlink_to(tmp_path / "outside")
    (sweep / "4/best.pt").symlink_to(sweep / "0/checkpoints/model.pt")
    assert "4" not in clean(sweep, "--keep", "1", "--yes")
    assert all((sweep / folder / "checkpoints/model.pt").exists() for folder in ("0", "../outside", "3"))
    assert (sweep / "4/data").is_symlink() and (sweep / "4/best.pt").is_symlink()


def test_a_folder_that_holds_or_is_a_better_jobs_folder_loses_only_its_own_files(sweep):
    add(sweep, 0, 0)
    add(sweep, 1, 1, folder="0")
    add(sweep, 2, 2, folder=".")
    (sweep / "reruns/0-1").mkdir(parents=True)
    write(sweep / "reruns/0-1/weights")
    assert clean(sweep, "--keep", "1", "--yes") == ["0"]
    assert (sweep / "reruns/0-1/weights").exists() and len(list(jobs_dir(sweep).iterdir())) == 3


def test_the_project_is_never_cleaned(sweep):
    write_info(sweep, SweepInfo(cwd=str(sweep), directions=["minimize"]))
    add(sweep, 0, 0, folder=".")
    assert clean(sweep, "--keep", "0", "--yes") == ["."]


def test_a_superseded_job_goes_unless_it_is_better_or_its_folder_is_now_the_best_jobs(sweep):
    add(sweep, 0, 9)
    add(sweep, 1, 9, folder="earlier/worse")
    add(sweep, 2, 0, folder="earlier/better")
    for job in range(3):
        add(sweep, job, 5 + job, run=2)
    assert clean(sweep, "--keep", "1", "--yes") == ["0", "earlier/better"]


def test_a_suspect_job_keeps_its_files(sweep):
    add(sweep, 0, 0), add(sweep, 1, 1, "suspect"), add(sweep, 2, 2)
    assert clean(sweep, "--keep", "1", "--sort", "value", "--yes") == ["0", "1"]


def test_files_from_before_or_after_a_jobs_attempts_stay(sweep):
    add(sweep, 0, 0), add(sweep, 1, 1)
    write(sweep / "1/input", RAN_AT - 60), write(sweep / "1/checkpoints/notes", RAN_AT + 60)
    assert clean(sweep, "--keep", "1", "--yes") == ["0"]
    assert (sweep / "1/input").exists() and (sweep / "1/checkpoints/notes").exists()


def test_what_a_kept_job_names_or_links_to_stays_and_so_does_a_nested_sweep(sweep):
    add(sweep, 0, 0, overrides=[f"x={sweep}/1/checkpoints/model.pt"])
    for job in range(1, 5):
        add(sweep, job, job)
    (sweep / "0/teacher").symlink_to(sweep / "2/checkpoints")
    (sweep / "3/checkpoints/.ddp").mkdir()
    assert clean(sweep, "--keep", "1", "--yes") == ["0", "1", "2", "3"]


def test_with_too_few_finished_jobs_nothing_is_deleted(sweep):
    add(sweep, 0, 0), add(sweep, 1, status="pruned")
    with pytest.raises(LauncherError, match="only 1 in"):
        clean(sweep, "--keep", "2", "--yes")
    assert len(list(sweep.glob("**/model.pt"))) == 2


@pytest.mark.parametrize(
    "words, text",
    [
        (["--keep", "1"], "--sort"),
        (["--keep", "-1"], "--keep=-1 is not valid"),
        (["--keep", "1", "--sort", "acc"], "acc"),
        (["--keep", "1", "--descending"], "needs --sort"),
    ],
)
def test_where_the_best_is_unclear_nothing_is_deleted(sweep, words, text):
    write_info(sweep, SweepInfo())
    add(sweep, 0, 0), add(sweep, 1, 1)
    with pytest.raises(LauncherError, match=text):
        clean(sweep, *words, "--yes")
    (jobs_dir(sweep) / "0-1.json").write_text("")
    with pytest.raises(LauncherError, match="is damaged"):
        clean(sweep, "--keep", "1", "--sort", "value", "--yes")
    assert len(list(sweep.glob("**/model.pt"))) == 2
