"""`hydra.launcher.detach=true` for `ddp` and `ddp_ray`: the user's command starts again, away from the terminal.

The new launcher makes all the checks. Until it has submitted its first jobs, this process shows its output, and fails
if it fails. A fork would spare running the script twice, but a forked child lacks the threads of the script and of its
libraries, and could wait for one of them all night.
"""

import contextlib
import itertools
import os
import select
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NoReturn

from ddp_launcher.app.setup import Setup
from ddp_launcher.backends.peers import engines
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.capture import capture_script
from ddp_launcher.report.commands import how_to_reach
from ddp_launcher.settings.variables import JOB_NUM
from ddp_launcher.store.record import jobs_dir
from ddp_launcher.system.signals import handling_signals
from ddp_launcher.whole_script.script_exit import ScriptExit

_LOOK_EVERY_S = 0.05
_RECORDS_S = 10  # the longest wait for the first records, which a full disk may never take


def detach(setup: Setup) -> NoReturn:
    """Exits without the rest of the script, its `finally` blocks and its exit handlers. The new launcher runs those."""
    invocation = setup.invocation
    run_command, rerun = invocation.run_command, invocation.rerun
    script = run_command.script if run_command else capture_script(is_first_launcher=False, is_whole=True)
    if script is None:
        raise LauncherError("hydra.launcher.detach=true needs a script or module that calls a @hydra.main function.")
    if ender := what_would_end_it(dict(os.environ), engines.is_from_shell(), os.getpid()):
        raise LauncherError(
            f"hydra.launcher.detach=true cannot work here: {ender} would end the sweep when this command returns. "
            "Use hydra.launcher.detach=false."
        )
    if run_command and run_command.head_start:
        run_command.head_start.discard()
    setup.warn_if_run_dir_is_idle()
    script_exit, (started, report_to), sweep_dir = ScriptExit(), os.pipe(), os.path.abspath(setup.sweep_dir())
    restart = replace(setup.restart_in(sweep_dir), started_fd=report_to)
    command, restart = (
        (rerun.command, restart) if rerun else restart.naming_folder([sys.executable, *sys.orig_argv[1:]])
    )
    environ = invocation.environ_at_start() | restart.as_variables()
    with _Log(Path(sweep_dir)) as log:
        launcher = subprocess.Popen(
            command,
            cwd=script.cwd,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=log.file,
            stderr=log.file,
            pass_fds=[report_to],
            start_new_session=True,
        )
        code = _wait_for_start(launcher, started, log, setup.settings.grace_s)
    script_exit.leave(SystemExit(code))


def what_would_end_it(environ: dict[str, str], from_shell: bool, pid: int) -> str | None:
    """Whatever kills a command's leftover processes when the command has ended."""
    if JOB_NUM in environ:
        return "the sweep that runs this job"
    if task := engines.detect_task(environ, from_shell):
        return task.engine
    if not from_shell and (allocation := engines.describe_allocation(environ)):
        return f"the end of {allocation}"
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" in environ:
        return "`ray job submit`"
    return "the end of the container" if pid == 1 else None


class _Log:
    """A new file in the sweep's folder for the launcher's output. Unless it is kept, it leaves no trace."""

    def __init__(self, sweep_dir: Path) -> None:
        self.sweep_dir, self.is_kept = sweep_dir, False
        self._new_folders = [folder for folder in (sweep_dir, *sweep_dir.parents) if not os.path.lexists(folder)]
        try:
            sweep_dir.mkdir(parents=True, exist_ok=True)
            self.path = self._create()
        except OSError as error:
            raise LauncherError(
                f"hydra.sweep.dir={sweep_dir} cannot be written: {error.strerror}. Choose another folder."
            ) from None
        self.file: BinaryIO = self.path.open("ab")
        self._reader = self.path.open("rb")

    def _create(self) -> Path:
        for count in itertools.count(1):
            path = self.sweep_dir / ("launcher.log" if count == 1 else f"launcher-{count}.log")
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        return path

    def show_new_lines(self) -> None:
        with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:  # the terminal may be gone
            stderr.write(self._reader.read())

    def __enter__(self) -> "_Log":
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()
        self._reader.close()
        if not self.is_kept:
            with contextlib.suppress(OSError):  # a folder that is not empty stays
                self.path.unlink()
                for folder in self._new_folders:
                    folder.rmdir()


def _wait_for_start(launcher: "subprocess.Popen[bytes]", started: int, log: _Log, grace_s: float) -> int:
    """Returns the command's exit code. A signal before the start stops the launcher, as it would without `detach`."""
    signals: list[int] = []

    def pass_on(signum: int) -> None:
        signals.append(signum)
        launcher.send_signal(signum)

    with handling_signals(pass_on, grace_s):
        while True:
            code = launcher.poll()  # first, since a short sweep may report its start and then end
            log.show_new_lines()
            if not signals and select.select([started], [], [], 0)[0]:
                break
            if code is not None:
                return code if code >= 0 else 128 - code
            time.sleep(_LOOK_EVERY_S)
    log.is_kept = True
    if jobs := int(os.read(started, 32)):
        _wait_for_records(log.sweep_dir, jobs)
        print(f"The sweep goes on as process {launcher.pid}, with its output in {log.path}.")
        print(how_to_reach(log.sweep_dir))
    else:
        print(f"This node has joined the sweep, and goes on as process {launcher.pid}, with its output in {log.path}.")
    return 0


def _wait_for_records(sweep_dir: Path, count: int) -> None:
    """So that the user's next command, such as `status` or `cancel`, finds the jobs."""
    deadline = time.monotonic() + _RECORDS_S
    while len(list(jobs_dir(sweep_dir).glob("*.json"))) < count and time.monotonic() < deadline:
        time.sleep(_LOOK_EVERY_S)
