"""The command that `hydra-ddp resume` and `detach=true` start. tests/core/test_steering.py runs such commands."""

import contextlib
import hashlib
import os
import shlex
import socket
import sys
from types import SimpleNamespace

import pytest
from hydra import initialize
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from ddp_launcher.app.detach import what_would_end_it
from ddp_launcher.cli import asking, resume, starting
from ddp_launcher.errors import LauncherError
from ddp_launcher.restart import surroundings
from ddp_launcher.restart.command_line import replace_overrides
from ddp_launcher.restart.restart import Restart
from ddp_launcher.store.lock import holding_lock, is_locked
from ddp_launcher.store.sweep_info import SweepInfo, write_info

MPI = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    "command, overrides, expected",
    [
        ("a.py -m x=1,2 y=3", "x=1,2,3 z=4", "a.py -m x=1,2,3 y=3 z=4"),
        ("a.py x=1 -m --config-name c", "z=4", "a.py x=1 z=4 -m --config-name c"),
        ("a.py --config-name=c x=1 --tag a=b", "a=c", "a.py --config-name=c x=1 a=c --tag a=b"),
        ("-m pkg.a -m", "z=4", "-m pkg.a -m z=4"),
        ("hydra-ddp run --rdzv-conf timeout=1 a.py", "timeout=2", "hydra-ddp run --rdzv-conf timeout=1 a.py timeout=2"),
        ("a.py +x=1 ++y=1 ~z", "x=2 y=2 z=2", "a.py +x=2 ++y=2 z=2"),
        ("a.py x=1 y=1 x=2", "x=3", "a.py y=1 x=3"),
        ("a.py +x=1 y=1,2 db@a=b", "~x ~y ~z db=c", "a.py db@a=b ~z db=c"),
    ],
)
def test_overrides_join_those_of_the_command(command, overrides, expected):
    assert replace_overrides(["python", *command.split()], overrides.split())[1:] == expected.split()


@pytest.fixture
def resumed(tmp_path, monkeypatch):
    """Saves a sweep's info, and returns what `hydra-ddp resume` starts."""
    (tmp_path / ".ddp/jobs").mkdir(parents=True)
    started = []
    monkeypatch.setattr(starting, "start", lambda *arguments: started.append(arguments))
    monkeypatch.setattr(os, "environ", {})

    def resumed(*overrides, **info):
        write_info(tmp_path, SweepInfo(**{"command": ["/gone/python", "a.py", "-m"], "cwd": str(tmp_path), **info}))
        resume.execute(SimpleNamespace(dir=tmp_path, overrides=list(overrides), dry_run=False))
        return started.pop()

    return resumed


def test_a_second_resume_remembers_the_overrides_of_the_first(resumed, tmp_path):
    command, cwd, variables = resumed("x=1,2")
    ours = ["hydra.launcher.resume=true", f"hydra.sweep.dir={tmp_path}"]
    assert (command, cwd) == ([sys.executable, "a.py", "-m", "x=1,2", *ours], str(tmp_path))
    os.environ.update(variables)
    restart = Restart.requested()
    assert (restart.sweep_dir, restart.must_resume, Restart.requested()) == (str(tmp_path), True, None)
    assert resumed(command=[word for word in command if word != restart.added_word])[0] == command


@pytest.mark.parametrize(
    "overrides, info, message",
    [
        (["3"], {}, "3 is no override"),
        (["x=[1"], {}, "is no override"),
        (["hydra.sweep.dir=other"], {}, "cannot be given"),
        (["++hydra.launcher.resume=false"], {}, "cannot be given"),
        ([], {"cwd": "/gone"}, r"/gone, which no longer exists.*\n.* a.py -m .*hydra.sweep.dir="),
        ([], {"command": []}, "Run the command that started it again, and add:\n  hydra.sweep.dir="),
        ([], {"command": ["python", "-m", "ipykernel_launcher"]}, "has not recorded a script's command"),
        ([], {"engine": "Open MPI with 4 tasks"}, "ran under Open MPI with 4 tasks"),
        ([], {"engine": "Slurm job 7"}, "ran under Slurm job 7"),
        ([], {"variable_digests": {"DATA": "1234", "SAME": None}}, r"ran: DATA \(then set\)\. "),
    ],
)
def test_refusals(resumed, overrides, info, message):
    with pytest.raises(LauncherError, match=message):
        resumed(*overrides, **info)


def test_a_resume_waits_for_a_cancelled_sweep_but_not_for_a_later_run(resumed, tmp_path, monkeypatch, capsys):
    with contextlib.ExitStack() as running:
        running.enter_context(holding_lock(tmp_path))
        asking.note_cancel(tmp_path)
        # Not `time.sleep` itself, which other tests' threads may still call.
        monkeypatch.setattr(resume, "time", SimpleNamespace(sleep=lambda _: running.close()))
        assert resumed() and not is_locked(tmp_path) and "Waiting until" in capsys.readouterr().err
    os.utime(tmp_path / ".ddp/cancelled", (0, 0))
    with holding_lock(tmp_path):
        assert not asking.is_being_cancelled(tmp_path)


def test_the_folder_of_a_rerun_is_refused(resumed, tmp_path):
    (tmp_path / ".ddp/rerun.json").touch()
    with pytest.raises(LauncherError, match="holds a rerun"):
        resumed()


def test_a_sweep_of_several_tasks_needs_tasks_again_or_the_users_word(resumed):
    tasks = {"engine": "srun with 8 tasks", "is_one_of_tasks": True}
    os.environ["SLURM_JOB_ID"] = "8"
    with pytest.raises(LauncherError, match="ran under srun"):
        resumed(**tasks)
    assert resumed(engine="Slurm job 7") and resumed("hydra.launcher.standalone=true", **tasks)
    os.environ.update(MPI)
    assert resumed(**tasks)


def test_without_a_saved_command_the_error_gives_one_from_hydras_own_file(resumed, tmp_path):
    overrides = {"hydra": ["hydra/launcher=ddp", "hydra.sweep.dir=old"], "task": ["x=1,2", "y=${x}"]}
    hydra = {"overrides": overrides, "job": {"name": "train", "config_name": "big"}, "runtime": {"cwd": "/a b"}}
    OmegaConf.save({"hydra": hydra}, tmp_path / "multirun.yaml")
    with pytest.raises(LauncherError) as error:
        resumed("x=3", command=[])
    assert shlex.split(str(error.value).splitlines()[1]) == [
        *("cd", "/a b", "&&", "python", "train.py", "--config-name=big", "-m", "hydra/launcher=ddp"),
        *(f"hydra.sweep.dir={tmp_path}", "x=3", "y=${x}", "hydra.launcher.resume=true"),
    ]


def test_variables_come_back_unless_they_are_set_or_belong_to_another_machine():
    anywhere, here = {"PYTHONPATH": "src", "PET_NPROC_PER_NODE": "2"}, {"CUDA_VISIBLE_DEVICES": "2,3"}
    environ = {**anywhere, **here, "TOKEN": "secret"}
    info = SweepInfo(salt="a", variable_digests=surroundings.digest_variables(environ, "a", ["TOKEN"]))
    info, slurm = surroundings.note_surroundings(info, environ, None), surroundings.Engine("Slurm job 7", False)
    assert info.host == socket.gethostname() and "secret" not in repr(info)
    assert surroundings.variables_to_restore(info, {}, None) == anywhere | here
    assert surroundings.variables_to_restore(info, {"CUDA_VISIBLE_DEVICES": ""}, None) == anywhere
    assert surroundings.variables_to_restore(info, {}, slurm) == anywhere
    assert surroundings.variables_to_restore(SweepInfo(host="other", variables=info.variables), {}, None) == anywhere
    assert surroundings.note_surroundings(SweepInfo(), environ, slurm).variables == anywhere
    assert surroundings.changed_variables(info, environ) == []
    assert surroundings.changed_variables(info, {"TOKEN": "other"}) == ["TOKEN"]


def test_a_variables_digest_is_salted_and_slow(monkeypatch):
    rounds, slow_hash = [], hashlib.pbkdf2_hmac
    monkeypatch.setattr(hashlib, "pbkdf2_hmac", lambda *given: rounds.append(given[3]) or slow_hash(*given))
    first, second = (surroundings.digest_variables({"PIN": "not cached yet"}, salt, ["PIN"]) for salt in "ab")
    assert first != second and min(rounds) >= 100_000


def test_no_credentials_are_saved():
    def saved(**environ):
        return surroundings.note_surroundings(SweepInfo(), environ, None).variables

    assert saved(RAY_ADDRESS="ray://head:10001") == {"RAY_ADDRESS": "ray://head:10001"}
    assert saved(RAY_ADDRESS="ray://head?token=1") == saved(RAY_ADDRESS="ray://me:word@head") == {}
    assert saved(PET_RDZV_CONF="key=/private", DDP_LAUNCHER_KEY="1") == {}


def test_a_script_cannot_lead_a_resume_into_another_folder_or_into_a_fresh_run():
    hydra = {"sweep": {"dir": "its/own"}, "launcher": {"resume": False}, "overrides": {"hydra": [], "task": []}}
    hydra["job"] = {"config_name": None}
    config, restart = OmegaConf.create({"hydra": hydra}), Restart("/sweep", must_resume=True)
    with initialize(version_base="1.3"):
        restart.keep_folder(config, GlobalHydra.instance().config_loader())
    assert config.hydra.sweep.dir == "/sweep"
    with pytest.raises(LauncherError, match="nothing was resumed"):
        restart.prepare(config)


@pytest.mark.parametrize(
    "environ, from_shell, pid, ender",
    [
        ({}, False, 9, None),
        ({"SLURM_JOB_ID": "7"}, True, 9, None),  # the shell of salloc
        ({"SLURM_JOB_ID": "7"}, False, 9, "the end of Slurm job 7"),
        (MPI, True, 9, "Open MPI"),
        ({"DDP_JOB_NUM": "0"}, False, 9, "the sweep that runs this job"),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}, False, 9, "`ray job submit`"),
        ({}, True, 1, "the end of the container"),
    ],
)
def test_where_a_detached_sweep_would_not_survive(environ, from_shell, pid, ender):
    assert what_would_end_it(environ, from_shell, pid) == ender
