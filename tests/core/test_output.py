"""Logs, console lines, the table and the live view."""

import contextlib
import json
import os
import pty
import re
import threading

import pytest

from harness import wait_until


def test_every_rank_has_its_logs_and_console_lines_say_whose_they_are(app):
    app.write("log.info(f'logged by {RANK}'); os.write(2, f'raw from {RANK}\\n'.encode())")
    output = app.run("+x=1,2", nproc_per_node=2)
    for rank, name in enumerate(["app.log", "app.rank1.log"]):
        assert re.fullmatch(
            rf"\[.*\]\[__main__\]\[INFO\] - logged by {rank}\n", (app.sweep_dir / "1" / name).read_text()
        )
        assert f"raw from {rank}" in (app.sweep_dir / f"1/console/rank{rank}.log").read_text()
        assert f"[job 1 rank {rank}] raw from {rank}\n" in output
    assert "\x1b" not in output


def test_progress_bars_stay_readable_in_a_file(app):
    app.write(
        """
        from tqdm import trange
        for _ in trange(3, desc="outer", mininterval=0):
            for _ in trange(500, desc="inner", mininterval=0, miniters=1, leave=False):
                pass
        """
    )
    lines = [line for line in app.run().split("\n") if line.startswith("[job 0 rank 0]")]
    assert len(lines) < 15
    assert re.match(r"\[job 0 rank 0\] outer: 100%.*3/3", lines[-1])
    assert not any("\r" in line or "\x1b" in line for line in lines)


def test_a_flood_and_a_large_value_arrive_whole_and_hold_up_no_other_job(app):
    app.write(
        """
        if JOB == 0:
            chunks = 0
            while chunks < 20 or not (HERE / "3").exists():
                sys.stdout.write(("x" * 999 + "\\n") * 1000); chunks += 1
            note(chunks=chunks)
            return b"x" * 20_000_000
        touch(str(JOB))
        """
    )
    output = app.run("+x=range(4)", n_jobs=2)
    assert output.count("[job 0 rank 0] " + "x" * 999 + "\n") == app.facts("chunks")[0] * 1000
    assert (app.sweep_dir / ".ddp/jobs" / app.records()[0]["value_file"]).stat().st_size > 20_000_000


def test_status_of_a_running_and_a_finished_sweep(app):
    run = app.write("note(); JOB and wait_for('go'); return {'loss': JOB}").start("+x=range(3)", n_jobs=1)
    app.wait_for_notes(2)
    assert "3 jobs: 1 done, 1 running, 1 waiting" in app.status()
    app.touch("go")
    assert run.wait().output.endswith(app.status())
    assert [job["value"] for job in json.loads(app.status("--json"))["jobs"]] == [{"loss": job} for job in range(3)]


def test_status_of_another_folder(app):
    assert "holds no sweep" in app.status(code=1)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_the_live_view_on_a_terminal(app, no_color):
    app.write("print('a line'); print('\\rstep 7', end='', flush=True); JOB and wait_for('seen')")
    screen, terminal = pty.openpty()
    subprocess_env = {"TERM": "xterm", "NO_COLOR": no_color or None, "COLUMNS": "80", "LINES": "24"}
    run = app.spawn(app.command("+x=a,b", devices="[7]"), subprocess_env, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(screen, 4096):
                shown.extend(data)

    def plain():
        return re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode(errors="replace"))

    reader = threading.Thread(target=read)
    reader.start()
    view = r"2 jobs: 1 done, 1 running; about \S+ left\s+job 1 .* \+x=b .*devices 7\s+rank 0: step 7"
    wait_until(lambda: re.search(view, plain()), "the live view")
    app.touch("seen")
    run.wait()
    reader.join()
    os.close(screen)
    assert "[job 1 rank 0] a line" in plain()
    assert bool(re.search(rb"\x1b\[3\dm", shown)) == (not no_color)


def test_long_overrides_do_not_bury_the_result_and_console_ranks_chooses_the_lines(app):
    output = app.write("print('said'); return 42").run(
        f"+data=/{'long/' * 40}set", "+x=1,2", nproc_per_node=2, console_ranks="[1]"
    )
    assert re.search(r"Job 1 \(\+x=2\) done in \S+ s: 42", output)
    assert re.findall(r"rank (\d)\] said", output) == ["1", "1"]
