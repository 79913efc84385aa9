"""An extra that does not work is switched off with one line, and fails no job."""

import pytest

from nvml import add_cards

# Each runs first in every interpreter. `broken` raises.
BREAKS = {
    "no memory file": ("stacks", "from ddp_launcher.system import process; process.create_memory_file = broken"),
    "no faulthandler": ("stacks", "import faulthandler; faulthandler.register = broken"),
    "no frames": ("stacks", "sys._current_frames = broken"),
    "no source lines": ("stacks", "from ddp_launcher.node.supervisor import lookout; lookout.is_own_file = broken"),
    "no rusage": ("memory figures", "import resource; resource.getrusage = broken"),
    "no page tables": ("memory figures", "import psutil; psutil.Process.memory_full_info = broken"),
    "no driver": ("GPU figures", "from ddp_launcher.node import cards; cards.loads = broken"),
    "no audit hooks": ("file checks", "sys.addaudithook = broken"),
    "a fault in the hook": (
        "file checks",
        "from ddp_launcher.rank.watch import file_watch; file_watch.absolute_path = broken",
    ),
    "no socket options": ("hang watch", "from ddp_launcher.system import tcp; tcp.has_receive_timeout = broken"),
    "no preloader": ("warm start", "from ddp_launcher.node.fork_server import preload; preload.Preloader = broken"),
    "no reseeding": ("warm start", "from ddp_launcher.compat import lightning; lightning.set_own_rank = broken"),
}
SITE = """
import sys
def broken(*args, **options):
    raise RuntimeError("it is broken")
"""


@pytest.mark.parametrize("how", BREAKS)
def test_a_broken_extra_costs_one_line(app, how):
    extra, code = BREAKS[how]
    app.file("site-packages/sitecustomize.py", SITE + code)
    app.env["PYTHONPATH"] = str(app.folder / "site-packages")
    add_cards(app, 4)
    needs_group = extra == "hang watch"
    task = "dist.init_process_group('gloo'); dist.barrier()\n" * needs_group
    app.write(f"{task}open(HERE / 'config.yaml').close(); wait_for('said'); return JOB", torch=needs_group)
    run = app.start("+x=0,1", nproc_per_node=2, stall_s=1)
    run.wait_for_output(f"Going on without {extra}: ")
    app.touch("said")
    (line,) = (line for line in run.wait().output.splitlines() if "Going on without" in line)
    assert "RuntimeError: it is broken" in line and app.values() == [0, 1] and "Traceback" not in run.output


def test_a_timeout_still_gives_the_ranks_their_grace_without_stacks(app):
    app.file("site-packages/sitecustomize.py", SITE + BREAKS["no source lines"][1])
    app.write("signal.signal(signal.SIGTERM, lambda *_: touch('saved')); wait_for('saved')")
    output = app.run(timeout_s=3, code=1, env={"PYTHONPATH": str(app.folder / "site-packages")})
    assert (app.folder / "saved").exists() and "Going on without stacks" in output
