"""The config that a rerun gets, and what `hydra-ddp rerun` refuses."""

import argparse
import dataclasses

import pytest
from omegaconf import OmegaConf

from ddp_launcher.cli import rerun as command
from ddp_launcher.errors import LauncherError
from ddp_launcher.restart.rerun import Rerun, RerunJob
from ddp_launcher.store.record import JobRecord, TrialInfo, jobs_dir
from ddp_launcher.store.records import write_record
from ddp_launcher.store.sweep_info import SweepInfo, write_info
from fake_sweep import fake_sweep


def rerun_of(tmp_path, saved, ran_with=(), added=()):
    OmegaConf.save(saved, tmp_path / "config.yaml")
    job = RerunJob(
        "", list(ran_with), str(tmp_path / "config.yaml"), "/sweep/0", "/sweep/reruns/0-1", 2, None, None, []
    )
    return Rerun("/sweep", job.folder, {0: job}, list(added), replaces=False, has_saved_code=False)


@pytest.mark.parametrize(
    "added, today, expected",
    [
        ([], {}, {"lr": 1, "model": {"depth": 1, "old": 1}}),
        (["lr=2"], {}, {"lr": 2, "model": {"depth": 1, "old": 1}}),  # the value that the edited file has too
        (["model.depth=5"], {"model": {"depth": 5, "new": 2}}, {"lr": 1, "model": {"depth": 5, "old": 1}}),
        (["model=wide"], {"model": {"width": 9}}, {"lr": 1, "model": {"width": 9}}),
        (["+experiment=a"], {"lr": 7, "tag": "a"}, {"lr": 7, "model": {"depth": 1, "old": 1}, "tag": "a"}),
    ],
)
def test_the_saved_config_changes_only_where_an_override_changes_it(tmp_path, added, today, expected):
    edited_file = {"lr": 2, "model": {"depth": 2, "new": 2}, "added_to_file": 2}
    rerun = rerun_of(tmp_path, {"lr": 1, "model": {"depth": 1, "old": 1}}, added=added)
    rerun.restore_config(0, config := OmegaConf.create({**edited_file, **today}), OmegaConf.create(edited_file))
    assert config == expected


def test_a_result_that_a_storage_holds_is_not_replaced(tmp_path):
    master = OmegaConf.create({"hydra": {"sweeper": {"storage": "sqlite:///s.db"}, "overrides": {"hydra": []}}})
    rerun = rerun_of(tmp_path, {})
    rerun.prepare(master)
    with pytest.raises(LauncherError, match="would leave the old results"):
        dataclasses.replace(rerun, replaces=True).prepare(master)


def test_an_added_override_takes_the_place_of_the_jobs_own(tmp_path):
    rerun = rerun_of(tmp_path, {}, ["+x=1", "model=a", "y=1"], ["x=2", "model=b", "+z=3"])
    assert rerun.given_jobs()[0][-4:] == ["+x=2", "model=b", "y=1", "+z=3"]


@pytest.mark.parametrize(
    "words, text",
    [
        ([], "Name the jobs"),
        (["0", "1"], "No job 1 has run"),
        (["0", "epochs"], "neither a job's number nor an override"),
        (["0", "lr=1,2"], "is a sweep"),
        (["0", "hydra.sweep.dir=a"], "cannot be changed"),
        (["0", "x=2", "--replace"], "tells the sweep's jobs apart"),
        (["0", "--saved-code"], "has not kept the code of job 0"),
        (["--where", "x=5"], "None of these jobs has run with x=5"),
    ],
)
def test_refusals_leave_nothing_behind(tmp_path, words, text):
    jobs_dir(tmp_path).mkdir(parents=True)
    write_info(tmp_path, SweepInfo(command=["false"]))
    trial = TrialInfo("a", [], {"+x": 1}, 0)
    write_record(tmp_path, JobRecord("0", 0, ["+x=1"], "", "0", attempts=1, world_size=1, trial=trial))
    (tmp_path / "0/.hydra").mkdir(parents=True)
    (tmp_path / "0/.hydra/config.yaml").write_text("x: 1")
    command.add_arguments(parser := argparse.ArgumentParser())
    with pytest.raises(LauncherError, match=text):
        command.execute(parser.parse_intermixed_args([str(tmp_path), *words]))
    assert not (tmp_path / "reruns").exists()


def test_a_job_runs_again_with_the_script_of_its_own_run(tmp_path, monkeypatch):
    def task(config, folder):
        yield from ()

    for num, script in enumerate(["train.py", "baseline.py"]):
        with fake_sweep(tmp_path, task, resume=True) as sweep:
            sweep.folder.info = SweepInfo(["python", script, "-m", f"x={num}"], str(tmp_path))
            sweep.run([f"x={num}"], num)
            sweep.next_event()
        (tmp_path / f"{num}/.hydra").mkdir(parents=True)
        (tmp_path / f"{num}/.hydra/config.yaml").write_text(f"x: {num}")
    scripts = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execve", lambda python, words, variables: scripts.append(words[1]))
    command.add_arguments(parser := argparse.ArgumentParser())
    for job in "01":
        command.execute(parser.parse_args([str(tmp_path), job]))
    assert scripts == ["train.py", "baseline.py"]
    with pytest.raises(LauncherError, match="--where run=1"):
        command.execute(parser.parse_args([str(tmp_path), "0", "1"]))
