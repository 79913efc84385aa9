"""Measuring real processes' memory, and their GPU through a stand-in for NVML."""

import pytest

from harness import wait_until
from nvml import USE_CARD, add_cards


def wait_for_figure(app, job, condition):
    wait_until(lambda: any(each["job"] == job and condition(each) for each in app.records()), f"job {job}'s figure")
    app.touch(f"seen{job}")


def test_memory_is_that_of_all_ranks_and_children_with_shared_pages_once(app):
    app.write(
        """
        if JOB == 1:
            assert not b"x" * (300 << 20)  # gone before any sample, and the job fails
        if JOB == 2:
            shared = b"x" * (150 << 20)
            for _ in range(2):
                if os.fork() == 0:
                    own = b"x" * (25 << 20)
                    wait_for("seen2")
                    os._exit(0)
            wait_for("seen2")
        """
    )
    run = app.start("+x=0,1,2", nproc_per_node=2, n_jobs=3)
    wait_for_figure(app, 2, lambda record: (record["peak_memory_mb"] or 0) > 2 * (150 + 2 * 25))
    run.wait(1)
    idle, spike, family = (record["peak_memory_mb"] for record in app.records())
    assert 10 < idle < 150 and 300 < spike < 600 + 2 * idle and 400 < family < 400 + 2 * idle
    assert app.statuses() == ["done", "failed", "done"]


@pytest.mark.parametrize("total_mb", [10_000, None], ids=["own memory", "the host's memory"])
def test_small_gpu_jobs_have_their_figures_and_draw_advice(app, total_mb):
    add_cards(app, 1, total_mb)
    task = """
        use_card(500); wait_for(f"seen{JOB}")
        return ctypes.c_int.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "sessions").value
    """
    run = app.write(task, top=f"import ctypes\n{USE_CARD}").start("+x=0,1")
    for job in range(2):
        wait_for_figure(app, job, lambda record: record["gpu_use_percent"])
    output = run.wait().output
    assert app.values() == [0, 0]  # no rank has inherited an open NVML
    names = "peak_gpu_memory_mb", "gpu_use_percent", "gpu_total_memory_mb"
    assert [[record[name] for name in names] for record in app.records()] == [[500, 20, total_mb]] * 2
    assert "peak VRAM" in output and ("5% of a GPU's memory" in output) == bool(total_mb)
    assert output.endswith("hydra.launcher.jobs_per_device=2\n") == bool(total_mb)
