"""Slurm's batch script, requeues, cancels and shared records, with shell scripts in place of Slurm's commands."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
from types import SimpleNamespace

import pytest

from ddp_launcher.backends import queue
from ddp_launcher.backends.base import SweepEnd
from ddp_launcher.backends.slurm.allocation import SlurmAllocation
from ddp_launcher.backends.slurm.batch_script import batch_script
from ddp_launcher.backends.slurm.batch_step import run_batch_step
from ddp_launcher.backends.slurm.submission import Submission, files_of
from ddp_launcher.backends.slurm.submitter import Submitter
from ddp_launcher.cli import asking
from ddp_launcher.cli import resize as resize_command
from ddp_launcher.cli.watch import WatchedSweep
from ddp_launcher.errors import LauncherError
from ddp_launcher.history.plan import Planner
from ddp_launcher.history.sweep_folder import SweepFolder
from ddp_launcher.lifecycle import JobStatus, StopReason
from ddp_launcher.settings.backends import SlurmSettings
from ddp_launcher.settings.schema import SweepSettings
from ddp_launcher.steering.control import Control
from ddp_launcher.store import requests
from ddp_launcher.store.code import Manifest, SweepCode, keep_code
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.store.records import read_stored
from ddp_launcher.store.table import make_table
from fake_sweep import HANG, FakeConfigs, fake_sweep

TIME_LIMIT = SweepEnd(StopReason.ALLOCATION_END, has_work_left=True)


class MockSlurm:
    def __init__(self, folder):
        self.folder, self.sweep_dir = folder, folder / "sweep"
        (folder / "bin").mkdir()
        for name in ("srun", "squeue", "scontrol", "scancel"):
            self.mock(name, "")
        self.mock("sbatch", "echo 7")

    def mock(self, name, code):
        (path := self.folder / "bin" / name).write_text(f'#!/bin/sh\necho "$@" >>"$0.calls"\n{code}\n')
        path.chmod(0o755)

    def calls(self, name):
        path = self.folder / "bin" / f"{name}.calls"
        return path.read_text().splitlines() if path.exists() else []

    def show_job(self, state="RUNNING", preempted_at="N/A", script=None):
        script = script or files_of(self.sweep_dir) / "batch.sh"
        self.mock("squeue", f"echo 'N/A|{state}|None|{preempted_at}|{script}|'")

    def submit(self, *values, resume=False, **settings):
        """A job for each value, or else a search."""
        queue.forget(self.sweep_dir)
        folder, manifest = SweepFolder(str(self.sweep_dir), resume), Manifest("/", None, None, [], ".", None, [], "")
        folder.code = SweepCode("/", lambda: keep_code(self.sweep_dir, {}, manifest, ask_git=False))
        planner = Planner(folder.earlier, FakeConfigs(self.sweep_dir), SweepSettings(resume=resume))
        planner.expect(batch := {num: [f"x={x}"] for num, x in enumerate(values)})
        grid = [planner.plan(given, num) for num, given in batch.items()]
        submitter = Submitter(SlurmSettings(**settings), on_one_node=False, search=None, detach=True)
        submitter.submit(folder, grid, lambda _: None, manifest, {}, os.environ)
        self.show_job()

    def run_batch_step(self, end, code=1, first=""):
        """srun exits with `code`, after the leader has noted `end`. Returns whether the allocation is requeued."""
        (self.folder / "end").write_bytes(pickle.dumps(end))
        note = f"cp {self.folder}/end {files_of(self.sweep_dir)}/0.end" if end else ""
        self.mock("srun", f"{first}\n{note}\nexit {code}")
        before = len(self.calls("scontrol"))
        run_batch_step(SlurmAllocation(self.sweep_dir))
        return self.calls("scontrol")[before:] == ["requeue 7"]

    @property
    def exit_codes(self):
        return Submission.read(self.sweep_dir).exit_codes()

    @contextlib.contextmanager
    def leading(self, task, index=0, resume=False):
        """An allocation's leader, which has submitted its jobs."""
        allocation = SlurmAllocation(self.sweep_dir, index)
        with fake_sweep(self.sweep_dir, task, lambda _, resume: allocation.open_folder(resume), resume=resume) as sweep:
            sweep.planner = allocation.planner(sweep.folder.earlier, sweep.configs, sweep.settings)
            for num, overrides in (allocation.jobs or {}).items():
                sweep.run(overrides, num)
            yield sweep, allocation

    def lead(self, index=0, resume=False):
        with self.leading(save_x, index, resume) as (sweep, _):
            finish(sweep)
            sweep.folder.note_all_started()
        return sweep.node.started

    def results(self):
        records = [record for record in read_stored(self.sweep_dir).records if record.status is JobStatus.DONE]
        assert all((self.sweep_dir / r.folder / "x").read_text() == r.overrides[0] for r in records)
        return sorted((record.overrides[0], record.folder.split("/")[0]) for record in make_table(records).jobs)


def save_x(config, folder):
    os.makedirs(folder, exist_ok=True)
    with open(f"{folder}/x", "w") as file:
        file.write(f"x={config['x']}")
    yield from ()


def finish(sweep):
    while sweep.next_event():
        pass


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    handlers = {signum: signal.getsignal(signum) for signum in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)}
    yield MockSlurm(tmp_path)
    for signum, handler in handlers.items():
        signal.signal(signum, handler)


# Like the real ones, these functions and files have commands that fail without harm.
TOOLS = """
module() { false; [ "$2" != missing ] && export LOADED="$LOADED$2 "; }
conda() { grep -q nothing /dev/null; [ "$2" != missing ] || return 1; export LOADED="$LOADED$2 "; }
"""


def run_setup(tmp_path, lines):
    (tmp_path / "tools.sh").write_text(f"{TOOLS}\nls missing 2>/dev/null\ntrue\n")
    (tmp_path / "batch.sh").write_text(batch_script(["source ./tools.sh", *lines], ["printenv", "LOADED"]))
    return subprocess.run(["bash", "batch.sh"], cwd=tmp_path, capture_output=True, text=True)


def test_setup_lines_run_in_one_shell(tmp_path):
    lines = ["module load a && conda activate b  # why", "if false; then", "module load no", "else", "module load c"]
    lines += ["fi", "module load \\", "d", "module load missing || true", "# a comment", "", "module load 'e f'"]
    done = run_setup(tmp_path, lines)
    assert (done.returncode, done.stdout) == (0, "a b c d e f \n"), done.stderr


@pytest.mark.parametrize(
    "line",
    [
        "source ./missing.sh",
        "module load missing",
        "conda activate missing",
        "no-such-command",
        "cd missing && module load a",
        "module load a && module load missing && true",
        "module load missing; module load a",
        "for name in missing a; do module load $name; done",
    ],
)
def test_a_failed_setup_line_stops_the_script_and_is_named(tmp_path, line):
    done = run_setup(tmp_path, [line, "echo next line"])
    assert done.returncode and "hydra.launcher.setup has failed" in done.stdout
    assert f"  {line}\n" in done.stdout and "next line" not in done.stdout


@pytest.mark.parametrize(
    "settings, search, message",
    [
        ({"setup": ("true", "if true; then", "echo")}, None, "setup is no valid bash from 'if true; then' on"),
        ({"timeout_min": 1}, None, "signal_delay_s=120 would stop the sweep at its start"),
        ({"additional_parameters": {"array": "0-3"}}, None, "Use hydra.launcher.jobs_per_allocation"),
        ({"jobs_per_allocation": 1}, "Optuna", "Use hydra.launcher.jobs_per_allocation=all"),
    ],
)
def test_a_bad_request_is_refused(settings, search, message):
    with pytest.raises(LauncherError, match=message):
        Submitter(SlurmSettings(**settings), on_one_node=False, search=search)


@pytest.mark.parametrize(
    "settings, option",
    [
        ({"gpus_per_task": "a100:2"}, "--gpus-per-node=a100:8"),
        ({"gpus_per_task": "1", "srun_args": ("--gpu-bind=closest",)}, "--gpus-per-task=1"),
        ({"gpus_per_task": "1", "additional_parameters": {"ntasks": 3}}, "--gpus-per-task=1"),
    ],
)
def test_tasks_see_each_others_gpus_unless_the_user_lays_them_out(slurm, settings, option):
    slurm.submit(0, tasks_per_node=4, **settings)
    assert [word for word in slurm.calls("sbatch")[-1].split() if word.startswith("--gpu")] == [option]


def test_only_a_request_without_cpus_is_warned_of(slurm, caplog):
    slurm.submit(0, cpus_per_task=8)
    assert "one CPU to share" not in caplog.text
    slurm.submit(0)
    assert "one CPU to share" in caplog.text


@pytest.mark.parametrize(
    "end, code, is_requeued, exit_codes",
    [
        (TIME_LIMIT, 143, True, {}),
        (TIME_LIMIT, 1, True, {}),  # a rank was killed for memory earlier
        (SweepEnd(StopReason.ALLOCATION_END, has_work_left=False), 143, False, {0: 0}),
        (SweepEnd(StopReason.ALLOCATION_END, has_work_left=False, has_failed=True), 143, False, {0: 1}),
        (SweepEnd(StopReason.CANCEL, has_work_left=True), 143, False, {0: 143}),
        (SweepEnd(StopReason.INTERRUPT, has_work_left=True), 143, False, {0: 143}),
        (SweepEnd(None, has_work_left=True, has_failed=True), 1, False, {0: 1}),  # on_failure=stop
        (SweepEnd(None, has_work_left=False), 1, False, {0: 0}),  # a rank was killed for memory, and was retried
        (SweepEnd(None, has_work_left=False), 3, False, {0: 3}),
        (SweepEnd(None, has_work_left=False, has_failed=True), 1, False, {0: 1}),
        (None, 137, False, {0: 137}),
    ],
)
def test_the_leader_decides_on_the_requeue(slurm, end, code, is_requeued, exit_codes):
    slurm.submit(0)
    assert slurm.run_batch_step(end, code) == is_requeued and slurm.exit_codes == exit_codes


def test_a_script_that_fails_after_its_sweep_fails_the_allocation(slurm):
    slurm.submit(0)
    slurm.run_batch_step(SweepEnd(None, has_work_left=False), first=f"touch {files_of(slurm.sweep_dir)}/0.error")
    assert slurm.exit_codes == {0: 1}


def test_a_resize_reaches_running_allocations_and_those_that_start_later(slurm, capsys, monkeypatch):
    def resize(n_jobs):
        resize_command.execute(SimpleNamespace(dir=slurm.sweep_dir, n_jobs=n_jobs))
        return capsys.readouterr().out

    slurm.submit(0, 1, jobs_per_allocation=1)
    script = files_of(slurm.sweep_dir) / "batch.sh"
    slurm.mock("squeue", f"echo '0|PENDING|None|N/A|{script}|'; echo '1|RUNNING|None|N/A|{script}|'")
    assert SlurmAllocation(slurm.sweep_dir).current_n_jobs(4) == 4
    with slurm.leading(lambda *_: iter([HANG]), index=1) as (sweep, allocation):
        control = Control(sweep, allocation)
        assert not control.on_request(requests.Resize(3, allocation=0), print)
        with requests.taking_requests(slurm.sweep_dir, control.on_request):
            assert (
                resize("3") == "Allocation 1: n_jobs is now 3.\nEach allocation that starts from now on has n_jobs=3.\n"
            )
    assert SlurmAllocation(slurm.sweep_dir).current_n_jobs(4) == 3
    monkeypatch.setattr(asking, "_PATIENCE_S", 0)
    with pytest.raises(LauncherError, match="Allocation 1 has not answered"):
        resize("2")
    allocation.note_end(TIME_LIMIT)  # so nobody waits for this leader's answer
    assert resize("auto") == "Each allocation that starts from now on has n_jobs=auto.\n"
    slurm.mock("squeue", f"mkdir $0.once && echo '0|PENDING|None|N/A|{script}|'; true")
    with pytest.raises(LauncherError, match="has ended before it could be resized"):
        resize("2")
    assert SlurmAllocation(slurm.sweep_dir).current_n_jobs(4) is None


def test_a_leader_that_is_killed_after_the_warning_does_not_cost_the_requeue(slurm):
    slurm.submit(0)
    assert slurm.run_batch_step(None, 137, first="kill -USR2 $PPID")


def test_only_time_limits_use_up_max_num_timeout(slurm, monkeypatch, capsys):
    slurm.submit(0, max_num_timeout=1)
    slurm.show_job(preempted_at="2026-01-01T00:00:00")
    for reason in (StopReason.INTERRUPT, StopReason.ALLOCATION_END, StopReason.INTERRUPT):
        assert slurm.run_batch_step(SweepEnd(reason, has_work_left=True))
    monkeypatch.setenv("SLURM_RESTART_COUNT", "3")
    slurm.show_job()
    assert slurm.run_batch_step(TIME_LIMIT) and not slurm.run_batch_step(TIME_LIMIT, 143)
    assert "max_num_timeout=1 allows no further requeue" in capsys.readouterr().out and slurm.exit_codes == {0: 143}


def test_an_allocation_that_another_has_requeued_is_left_alone_and_a_cancelled_one_does_not_start(slurm):
    slurm.submit(0)
    slurm.show_job("COMPLETING")
    assert not slurm.run_batch_step(TIME_LIMIT) and slurm.exit_codes == {}
    queue.cancel(slurm.sweep_dir)
    assert not slurm.run_batch_step(TIME_LIMIT) and len(slurm.calls("srun")) == 1


def test_a_busy_controller_does_not_cost_the_requeue(slurm, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    slurm.submit(0)
    fails_once = 'mkdir "$0.failed" && echo timed out >&2 && exit 1'
    slurm.mock("squeue", f"{fails_once}; echo 'N/A|RUNNING|None|N/A|batch.sh|'")
    slurm.mock("scontrol", f"{fails_once}; true")
    slurm.run_batch_step(TIME_LIMIT)
    assert slurm.calls("scontrol") == ["requeue 7"] * 2 and slurm.exit_codes == {}


@pytest.mark.parametrize(
    "values, hangs, error, has_work_left",
    [
        ([0], True, SystemExit(), True),
        ([0], False, SystemExit(), False),
        ([], False, SystemExit(), True),
        ([], False, None, False),
    ],
)
def test_the_leader_notes_whether_work_is_left(slurm, values, hangs, error, has_work_left):
    slurm.submit(*values)
    with slurm.leading(lambda *_: iter([HANG] * hangs)) as (sweep, allocation):
        hangs or finish(sweep)
        control = Control(sweep, allocation)
        assert control.on_request(requests.WarnOfTimeLimit(allocation.index), print)
        finish(sweep)
        control.on_sweep_end(None, error, None)
    assert pickle.loads(allocation.note_file("end").read_bytes()) == SweepEnd(StopReason.ALLOCATION_END, has_work_left)


def test_cancel_touches_only_this_sweeps_allocation(slurm):
    slurm.submit(0)
    copy = shutil.copytree(slurm.sweep_dir, slurm.folder / "copy")
    # A copy of the folder; then the same id for another sweep, for another script, and for an interactive job.
    for folder, script in [
        (copy, None),
        *((slurm.sweep_dir, s) for s in (files_of(copy) / "batch.sh", "/a|b", "(null)")),
    ]:
        slurm.show_job(script=script)
        assert not queue.is_queued(folder)
        with pytest.raises(LauncherError, match="nothing was cancelled"):
            queue.cancel(folder)
    assert not slurm.calls("scancel")
    slurm.show_job()
    (link := slurm.folder / "link").symlink_to(slurm.sweep_dir)
    slurm.mock("scancel", "echo timed out >&2; exit 1")
    with pytest.raises(LauncherError, match="timed out"):
        queue.cancel(link)
    assert not SlurmAllocation(link).is_cancelled()
    slurm.mock("scancel", "")
    queue.cancel(link)
    assert slurm.calls("scancel") == ["7", "7"] and SlurmAllocation(link).is_cancelled()


def test_status_calls_squeue_once_and_opens_a_moved_folder_of_the_first_release(slurm):
    slurm.submit(0)
    as_released = {"format": 1, "dir": None, "job_id": "7", "allocations": 1}
    (files_of(slurm.sweep_dir) / "submission.json").write_text(json.dumps(as_released))
    state = queue.SweepState(slurm.sweep_dir)
    assert state.is_live and state.describe([]) == "Slurm job 7: running\n" and len(slurm.calls("squeue")) == 1
    moved = slurm.sweep_dir.rename(slurm.folder / "moved")
    (files_of(moved) / "0.exit").write_text("")  # as after a crash
    slurm.mock("squeue", "echo no controller >&2; exit 1")
    assert "Slurm does not answer" in queue.SweepState(moved).describe([])
    (files_of(moved) / "0.exit").write_text("0")
    state = queue.SweepState(moved)
    assert not state.is_live and state.describe([]) == ""


def test_a_watcher_seldom_calls_squeue_and_outlasts_a_busy_controller(slurm):
    slurm.submit(0)
    slurm.show_job("PENDING")
    sweep = WatchedSweep(slurm.sweep_dir)
    assert all(sweep.refresh(now) for now in range(60)) and len(slurm.calls("squeue")) == 7
    assert sweep.queue_line == "Slurm job 7: pending\n" and [each.status for each in sweep.records] == ["waiting"]
    slurm.mock("squeue", "echo no controller >&2; exit 1")
    assert sweep.refresh(100) and "does not answer" in sweep.queue_line
    slurm.mock("squeue", "")
    assert not sweep.refresh(200)


def test_a_submission_that_never_starts_changes_no_result(slurm):
    slurm.submit("a", "b")
    slurm.lead()
    slurm.submit("b", "c")
    assert slurm.results() == [("x=a", "0"), ("x=b", "1")]
    slurm.submit("a", "b", resume=True)
    assert len(slurm.calls("sbatch")) == 5 and slurm.results() == [("x=a", "0"), ("x=b", "1")]  # only its dry run


def test_an_arrays_allocations_move_earlier_jobs_aside_as_their_own_jobs_start(slurm):
    slurm.submit("a", "b", "c")
    slurm.lead()
    slurm.submit("d", "a", "c", jobs_per_allocation=1)
    slurm.lead(1)
    assert slurm.results() == [("x=a", "1"), ("x=b", "earlier"), ("x=c", "2")]
    assert (replacing := slurm.sweep_dir / ".ddp/replacing").exists()  # so a resume would not take the old c
    assert slurm.lead(0) == [0] and slurm.lead(2) == [2] and not replacing.exists()
    assert slurm.results() == [("x=a", "1"), ("x=b", "earlier"), ("x=c", "2"), ("x=d", "0")]
    assert slurm.lead(1) == []  # requeued


def test_an_allocation_goes_on_when_records_are_lost(slurm):
    slurm.submit("a", "b", "c")
    first, second, _ = sorted(jobs_dir(slurm.sweep_dir).iterdir())
    first.unlink()
    second.write_text("")
    assert slurm.lead() == [0, 1, 2] and slurm.results() == [("x=a", "0"), ("x=b", "1"), ("x=c", "2")]
    assert len(list(jobs_dir(slurm.sweep_dir).glob("*.json"))) == 3
