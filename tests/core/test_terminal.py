"""On a terminal: the keyboard for ranks, progress bars, and `status --watch`."""

import contextlib
import os
import pty
import re
import signal
import threading

import pytest

from harness import HYDRA_DDP, wait_until


class Screen:
    def __init__(self, app, command):
        self._end, terminal = pty.openpty()
        variables = {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
        self.run = app.spawn(command, variables, stdin=terminal, stdout=terminal, stderr=terminal)
        os.close(terminal)
        self._shown = bytearray()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._end, 4096):
                self._shown.extend(data)

    @property
    def text(self):
        return re.sub(r"\x1b\[[\d;?]*\w", "", self._shown.decode(errors="replace"))

    def wait_for(self, pattern):
        wait_until(lambda: re.search(pattern, self.text) or self.run.process.poll() is not None, pattern)
        assert re.search(pattern, self.text), self.text

    def type(self, line):
        os.write(self._end, f"{line}\n".encode())

    def wait(self, code=0):
        self.run.wait(code)
        self._reader.join()
        os.close(self._end)
        return self.text


@pytest.mark.parametrize("call", ["if RANK == 1: breakpoint()", "dist.init_process_group('gloo'); dist.breakpoint(1)"])
def test_one_job_gives_a_prompt(app, call):
    app.write(f"{call}\nreturn 1", torch="dist" in call)
    screen = Screen(app, app.command(nproc_per_node=2, console_ranks="[0]"))
    screen.wait_for(r"\[job 0 rank 1\] \(Pdb\) $")
    screen.type("p 6 * 7")
    screen.wait_for(r"rank 1\] 42\s+.*\(Pdb\) $")
    screen.type("continue")
    assert "1 done" in screen.wait()


def test_several_jobs_give_a_hint(app):
    assert "only in a sweep of one job" in Screen(app, app.write("breakpoint()\npass").command("+x=1,2")).wait(1)


def test_richs_bars_show_live_and_leave_their_last_state(app):
    app.write(
        """
        from rich.progress import Progress
        with Progress() as bars:
            bars.add_task("epochs")
            bars.advance(bars.add_task("batches", total=4))
            print("above the bars")
            wait_for("seen")
        """
    )
    screen = Screen(app, app.command())
    screen.wait_for(r"rank 0: batches.* 25%")
    screen.wait_for(r"rank 0\] above the bars")
    app.touch("seen")
    lines = re.findall(r"rank 0\] (\w+)", screen.wait())
    assert lines[-2:] == ["epochs", "batches"] and lines.count("above") == 1 and len(lines) <= 4


def test_status_watch_follows_a_sweep_until_it_ends_or_is_killed(app):
    app.write(
        "log_metrics({'loss': 0.5}, 7); note(); wait_for(f'go{JOB}'); assert JOB, 'too early'",
        top="from ddp_launcher import log_metrics",
    )
    sweep, watch = app.start("+x=1,2", n_jobs=2, stall_s=1), [*HYDRA_DDP, "status", "--watch", app.sweep_dir]
    app.wait_for_notes(2)
    screen, piped, left = Screen(app, watch), app.spawn(watch), app.spawn(watch)
    screen.wait_for(r"job 1 +\S+  \+x=2  step 7.*  loss=0.5\s+stalled: .*app.py")
    left.wait_for_output("(2 stalled)")
    left.process.send_signal(signal.SIGINT)
    assert left.wait(130).output.endswith("\nThe sweep goes on.\n")
    piped.wait_for_output("2 running")
    app.touch("go0")
    screen.wait_for("Job 0 failed: .*too early")
    piped.wait_for_output("Job 0 failed: ")
    sweep.process.kill()
    sweep.wait(-signal.SIGKILL)
    assert "2 jobs: 1 failed, 1 killed" in screen.wait()
    assert piped.wait().output.endswith(app.status())
