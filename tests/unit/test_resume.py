"""Which earlier job a new one continues, and what becomes of the earlier jobs' records and files."""

import errno
import fcntl
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from ddp_launcher.errors import LauncherError
from ddp_launcher.history import aside
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.store.metrics import read_curves
from ddp_launcher.store.record import JobRecord, jobs_dir
from ddp_launcher.store.records import read_stored, read_sweep
from ddp_launcher.store.table import make_table
from fake_sweep import HANG, fake_sweep
from harness import wait_until
from report.stored_sweep import write_sweep


def task(config, folder):
    """Returns the checkpoint that it has found."""
    checkpoint = Path(folder, "checkpoint")
    found = checkpoint.read_text() if checkpoint.exists() else None
    checkpoint.parent.mkdir(exist_ok=True)
    checkpoint.write_text(config["x"])
    yield 0, {"loss": 1}
    assert config["x"] != "bad"
    return found


def run(sweep_dir, *values, task=task, subdir=None, changes=None, **settings):
    """For each job that ran: its x, its folder, and the checkpoint that it found."""
    with fake_sweep(sweep_dir, task, **settings) as sweep:
        sweep.configs.subdir, sweep.configs.changes = subdir, changes or {}
        sweep.planner.expect(batch := {num: [f"x={value}"] for num, value in enumerate(values)})
        for planned in [sweep.planner.plan(given, num) for num, given in batch.items()]:
            sweep.submit(planned)
        ran = [(each.job.overrides[0][2:], each.record.folder, each.value) for each in iter(sweep.next_event, None)]
    sweep.folder.note_all_started()
    return ran


def table(sweep_dir):
    return [(record.job, record.overrides[0][2:], record.folder) for record in make_table(read_sweep(sweep_dir)).jobs]


def split_table(records, is_live=False):
    found = make_table(records, is_live=is_live)
    return found.jobs, found.superseded


def as_format_1(sweep_dir, *without):
    for path in jobs_dir(sweep_dir).glob("*.json"):
        unknown = ("id", "first_run", "replaces", "outdated_in", *without)
        data = {name: value for name, value in json.loads(path.read_text()).items() if name not in unknown}
        path.write_text(json.dumps({**data, "format": 1}))


def checkpoints(sweep_dir):
    """Of each record that counts, by its x."""
    records = make_table(read_sweep(sweep_dir)).jobs
    return {record.overrides[0][2:]: (sweep_dir / record.folder / "checkpoint").read_text() for record in records}


def test_jobs_are_matched_by_config_and_only_unfinished_ones_run(tmp_path):
    run(tmp_path, "a", "bad", "b")
    assert [job[:2] for job in run(tmp_path, "new", "b", "bad", "a", resume=True)] == [("new", "3"), ("bad", "1")]
    assert table(tmp_path) == [(0, "a", "0"), (1, "bad", "1"), (2, "b", "2"), (3, "new", "3")]


def test_jobs_of_another_day_join_the_table_under_numbers_that_stay(tmp_path):
    run(tmp_path, "a", "b")
    run(tmp_path, "c", resume=True)
    assert [job[:2] for job in table(tmp_path)] == [(0, "a"), (1, "b"), (2, "c")]
    run(tmp_path, "d")
    assert [job[:2] for job in table(tmp_path)] == [(0, "d"), (1, "b"), (2, "c"), (3, "a")]
    run(tmp_path, "e", "a", resume=True)
    assert [job[:2] for job in table(tmp_path)] == [(0, "d"), (1, "b"), (2, "c"), (3, "a"), (4, "e")]


def test_an_edited_config_supersedes_its_earlier_job_until_the_edit_is_undone(tmp_path):
    run(tmp_path, "a", "b")
    run(tmp_path, "b", "a", resume=True, changes={"fingerprint": "edited"})
    assert table(tmp_path) == [(0, "a", "0-2"), (1, "b", "1-2")]
    assert run(tmp_path, "a", resume=True) == []
    assert table(tmp_path) == [(0, "a", "0"), (1, "b", "1-2")]


def test_a_job_with_other_variables_supersedes_nothing_and_one_that_uses_its_number_keeps_it(tmp_path):
    run(tmp_path, "a")
    run(tmp_path, "a", resume=True, changes={"fingerprint": "reads another value", "variables": "other"})
    assert table(tmp_path) == [(0, "a", "0"), (1, "a", "1")]
    run(tmp_path, "b", resume=True, changes={"depends_on_num": True})
    assert table(tmp_path) == [(0, "b", "0-2"), (1, "a", "1"), (2, "a", "0")]


@pytest.mark.parametrize("resume", [False, True])
def test_a_job_with_another_primary_config_supersedes_nothing(tmp_path, resume):
    run(tmp_path, "a")
    as_format_1(tmp_path, "config_name")
    (tmp_path / "multirun.yaml").write_text("hydra: {job: {config_name: adam}}")
    run(tmp_path, "a", resume=True, changes={"fingerprint": "edited", "config_name": "adam"})
    assert table(tmp_path) == [(0, "a", "0-2")]
    run(tmp_path, "a", resume=resume, changes={"fingerprint": "other file", "config_name": "sgd"})
    names = [record.config_name for record in make_table(read_sweep(tmp_path)).jobs]
    assert names == (["adam", "sgd"] if resume else ["sgd", "adam"])


def test_a_superseded_job_stays_so_when_a_rerun_with_other_overrides_replaces_its_successor():
    old = JobRecord("0", 0, ["x=a"], "", "0", JobStatus.DONE, attempts=1)
    edited = replace(old, id="edited", run=2)
    rerun = replace(old, id="rerun", run=2, overrides=["x=a", "epochs=9"], replaces=["edited"])
    assert split_table([old, edited, rerun]) == ([rerun], [old, edited])


def test_a_job_that_was_never_started_has_a_row_only_while_its_sweep_lives():
    done = JobRecord("0", 0, ["x=a"], "", "0", JobStatus.DONE, attempts=1)
    waiting = JobRecord("0-2", 0, ["+x=a"], "", "0", run=2, replaces=["0"])
    assert split_table([done, waiting], is_live=True) == ([done, waiting], [])
    assert split_table([done, waiting]) == ([done], [waiting])


def test_only_a_job_with_a_result_supersedes_another(tmp_path):
    def crashes(config, folder):
        yield 0, {"loss": 9}
        raise KeyError

    def rows():
        return [(record.job, record.run, record.status) for record in make_table(read_sweep(tmp_path)).jobs]

    run(tmp_path, "a")
    run(tmp_path, "a", task=crashes)
    assert rows() == [(0, 1, "done"), (0, 2, "failed")]
    assert [read_curves(each.metrics_file(tmp_path))["loss"] for each in read_sweep(tmp_path)] == [[(0, 1)], [(0, 9)]]
    run(tmp_path, "a", resume=True)
    assert rows() == [(0, 3, "done")]


def test_two_jobs_of_a_run_never_share_a_folder(tmp_path):
    assert run(tmp_path, "a", "b", subdir="same") == [("a", "same", None), ("b", "same-2", None)]


def test_records_of_the_first_release_keep_their_configs_over_several_resumes(tmp_path):
    run(tmp_path, "a", "b", "c")
    as_format_1(tmp_path, "resolved")
    for values in ("abc", "cba"):
        assert run(tmp_path, *values, resume=True) == []


def test_the_next_run_finishes_a_move_that_was_killed_halfway(tmp_path, monkeypatch):
    def move_one_file(sweep_dir, record):
        finish_move(sweep_dir, replace(record, unmoved=record.unmoved[-1:]))
        raise OSError("killed")

    finish_move = aside.finish_move
    run(tmp_path, "a")
    with monkeypatch.context() as patch, pytest.raises(LauncherError, match="killed"):
        patch.setattr(aside, "finish_move", move_one_file)
        run(tmp_path, "b")
    assert os.listdir(tmp_path / "0") == ["checkpoint"]
    assert run(tmp_path, "b") == [("b", "0", None)] and checkpoints(tmp_path) == {"a": "a", "b": "b"}
    assert sorted(path.name for path in tmp_path.glob("earlier/*/*")) == ["checkpoint", "metrics.jsonl"]
    assert not any(record.unmoved for record in read_sweep(tmp_path))


def test_a_move_leaves_a_nested_sweep_alone(tmp_path):
    run(tmp_path, "a")
    run(nested := tmp_path / "0/stages/second", "inner")
    assert run(tmp_path, "b") == [("b", "0", None)]
    assert checkpoints(nested) == {"inner": "inner"} and checkpoints(tmp_path) == {"a": "a", "b": "b"}


def test_a_second_stage_that_would_move_another_jobs_input_is_refused(tmp_path):
    run(tmp_path, "a")
    with pytest.raises(LauncherError, match=f"{tmp_path}/0/checkpoint"):
        run(tmp_path, "b", f"{tmp_path}/0/checkpoint")
    assert table(tmp_path) == [(0, "a", "0")] and checkpoints(tmp_path) == {"a": "a"}


def test_equal_jobs_are_counted_and_never_share_a_folder(tmp_path):
    for _ in range(2):
        ran = run(tmp_path, "a", "a")
    assert ran == [("a", "0", "a"), ("a", "1", "a")]
    assert run(tmp_path, "a", "a", "a", resume=True) == [("a", "2", None)]


def test_a_job_that_the_sweep_does_not_reach_keeps_its_failure(tmp_path):
    run(tmp_path, "bad", "bad")
    run(tmp_path, "bad", "bad", resume=True, on_failure="stop")
    assert [(record.attempts, record.status) for record in read_sweep(tmp_path)] == [(2, "failed"), (1, "failed")]


def test_another_config_gets_an_empty_folder_and_the_earlier_job_stays_whole(tmp_path):
    run(tmp_path, "a", "b")
    assert run(tmp_path, "c") == [("c", "0", None)]
    assert checkpoints(tmp_path) == {"a": "a", "b": "b", "c": "c"}
    assert run(tmp_path, "a", "b", "c", resume=True) == []


def test_swapped_configs_find_no_checkpoint_of_each_other(tmp_path):
    run(tmp_path, "a", "b")
    assert sorted(run(tmp_path, "b", "a", n_jobs=2)) == [("a", "1", None), ("b", "0", None)]
    old = make_table(read_sweep(tmp_path)).superseded
    assert [(each.run, (tmp_path / each.folder / "checkpoint").read_text()) for each in old] == [(1, "a"), (1, "b")]


def test_the_same_config_keeps_its_folder_and_its_earlier_record_and_metrics(tmp_path):
    run(tmp_path, "a")
    assert run(tmp_path, "a") == [("a", "0", "a")]
    old, new = read_sweep(tmp_path)
    assert (old.run, old.attempts, new.first_run, new.replaces) == (1, 1, 2, [old.id])
    assert read_curves(tmp_path / "0/metrics.jsonl") == {"loss": [(0, 1)]}
    assert '"loss": 1' in (tmp_path / "0/console/earlier_metrics.jsonl").read_text()


def test_in_the_sweeps_own_folder_only_the_jobs_files_move(tmp_path):
    (tmp_path := tmp_path / "exp").mkdir()
    (tmp_path / "tokenizer").write_text("the user's input")
    run(tmp_path, "a", subdir=".")
    run(tmp_path, "a", subdir=".")
    run(tmp_path, "grid")
    assert run(tmp_path, "b", subdir=".") == [("b", ".", None)]
    assert checkpoints(tmp_path) == {"a": "a", "grid": "grid", "b": "b"}
    assert (tmp_path / "tokenizer").exists() and (tmp_path / "0/checkpoint").exists()


def test_a_file_that_an_override_names_stays_for_that_job_alone(tmp_path):
    run(tmp_path, "a")
    assert run(tmp_path, named := f"{tmp_path}/0/checkpoint") == [(named, "0", "a")]
    assert run(tmp_path, "c") == [("c", "0", None)]
    assert checkpoints(tmp_path) == {"a": "a", named: named, "c": "c"}


def test_the_project_does_not_move_when_it_is_the_jobs_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(tmp_path, "a", subdir=".")
    (tmp_path / "model.py").touch()
    run(tmp_path, "b", subdir=".")
    assert (tmp_path / "model.py").exists() and len(list(tmp_path.glob("earlier/*/metrics.jsonl"))) == 1


def test_no_job_starts_in_a_folder_that_cannot_be_cleared(tmp_path):
    run(tmp_path, "a")
    (tmp_path / "earlier").write_text("a file is in the way")
    with pytest.raises(LauncherError, match="cannot be moved"):
        run(tmp_path, "b")
    assert (tmp_path / "0/checkpoint").read_text() == "a"


def test_a_run_without_resume_replaces_the_earlier_run_even_if_it_is_cut_short(tmp_path):
    run(tmp_path, "a", "b", "c")
    with fake_sweep(tmp_path, lambda *_: iter([HANG])) as sweep:
        sweep.run(["x=a"], 0)
        wait_until(lambda: sweep.node.started)
        sweep.stop(StopReason.INTERRUPT, "The test")
    assert [job[0] for job in run(tmp_path, "a", "b", "c", resume=True)] == ["a", "b", "c"]


def test_a_job_whose_folder_is_gone_runs_again_unless_the_leader_never_saw_it(tmp_path):
    run(tmp_path, "a", "b")
    path = next(jobs_dir(tmp_path).glob("1-*.json"))
    path.write_text(path.read_text().replace('"folder_seen": true', '"folder_seen": false'))
    for folder in "01":
        shutil.rmtree(tmp_path / folder)
    assert run(tmp_path, "a", "b", resume=True) == [("a", "0", None)]


def test_records_and_earlier_results_outlast_a_task_that_empties_the_sweeps_folder(tmp_path):
    def tidy(config, folder):
        shutil.rmtree(folder)
        os.mkdir(folder)
        yield from ()

    run(tmp_path := tmp_path / "exp", "a", subdir=".")
    run(tmp_path, "b", task=tidy, subdir=".")
    assert [path.read_text() for path in tmp_path.parent.glob("**/checkpoint")] == ["a"]
    assert sorted((record.overrides, record.status) for record in read_sweep(tmp_path)) == [
        (["x=a"], "done"),
        (["x=b"], "done"),
    ]


@pytest.mark.parametrize("damage", ["", '{"format": 1, "job": 0, "sta', "[]", '{"format": 1}'])
def test_a_damaged_record_is_named_and_kept_and_its_folder_stays_its_own(tmp_path, caplog, damage):
    run(tmp_path, "a", "b")
    (path := next(jobs_dir(tmp_path).glob("0-*.json"))).write_text(damage)
    assert read_stored(tmp_path).damaged == [path]
    assert run(tmp_path, "c", "b", "a", resume=True) == [("c", "2", None), ("a", "0", "a")]
    assert f"{path} is damaged" in caplog.text and path.with_suffix(".damaged").read_text() == damage
    assert read_stored(tmp_path).damaged == [] and run(tmp_path, "a", resume=True) == []


def test_a_network_file_system_without_locks_and_with_stale_handles(tmp_path, monkeypatch, caplog):
    run(tmp_path, "a")
    read_bytes, stale = Path.read_bytes, set()

    def stale_once(path):
        if path not in stale:
            stale.add(path)
            raise OSError(errno.ESTALE, "Stale file handle")
        return read_bytes(path)

    def no_lock(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(Path, "read_bytes", stale_once)
    monkeypatch.setattr(fcntl, "flock", no_lock)
    assert run(tmp_path, "a", "b", resume=True) == [("b", "1", None)]
    assert "cannot be locked" in caplog.text


def test_a_record_is_synced_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    synced, replaced, rename = set(), [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.readlink(f"/proc/self/fd/{fd}")))
    monkeypatch.setattr(os, "replace", lambda old, new: (replaced.append(str(old) in synced), rename(old, new)))
    run(tmp_path, "a")
    assert replaced and all(replaced)


def test_lines_that_are_not_ours_or_too_large_cannot_break_a_curve(tmp_path):
    lines = ["[1]", "7", "{", '{"step": "x", "_attempt": 1, "a": 1}', '{"step": 0, "a": 1}', "[" * 100_000]
    lines.append(f'{{"step": 0, "_attempt": 1, "a": {10**400}, "b": "text"}}')
    (tmp_path / "metrics.jsonl").write_text("\n".join(lines))
    assert read_curves(tmp_path / "metrics.jsonl") == {"a": [(0, float("inf"))]}


def test_a_run_that_is_refused_before_its_first_job_keeps_the_jobs_that_never_started(tmp_path):
    write_sweep(tmp_path, [{"overrides": ["x=a"], "status": "cancelled", "attempts": 0}])
    assert run(tmp_path, resume=True) == [] and table(tmp_path) == [(0, "a", "0")]
    run(tmp_path, "b", resume=True)
    assert [record.overrides for record in read_sweep(tmp_path)] == [["x=b"]]
