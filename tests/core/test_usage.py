"""Measuring real processes' memory, and their GPU through a stand-in for NVML."""

from harness import wait_until

# One card of 10,000 MB, a fifth busy. Each process that has written a file `on_gpu.<pid>` has 500 MB of it.
NVML = """
    import os, pathlib, types
    HERE, Facts, MB = pathlib.Path(__file__).parent, types.SimpleNamespace, 2**20
    NVML_DEVICE_MIG_ENABLE, NVMLError = 1, KeyError
    nvmlDeviceGetCount, nvmlDeviceGetHandleByIndex, nvmlShutdown = lambda: 1, int, list
    nvmlDeviceGetUUID = lambda _: f"GPU-{os.environ['TEST_MARK']}"
    nvmlDeviceGetMigMode, nvmlDeviceGetName = lambda _: [0, 0], lambda _: "A100"
    nvmlDeviceGetMemoryInfo = lambda _: Facts(used=1000 * MB, total=10_000 * MB)
    nvmlDeviceGetUtilizationRates = lambda _: Facts(gpu=20)
    opened_by = []
    nvmlInit = lambda: opened_by.append(os.getpid())

    def nvmlDeviceGetComputeRunningProcesses(_):
        pids = [int(path.suffix[1:]) for path in HERE.glob("on_gpu.*")]
        return [Facts(pid=pid, usedGpuMemory=500 * MB) for pid in pids if os.path.exists(f"/proc/{pid}")]
"""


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


def test_small_gpu_jobs_have_their_figures_and_draw_advice(app):
    app.file("site-packages/pynvml.py", NVML)
    app.env["PYTHONPATH"] = str(app.folder / "site-packages")
    app.write(
        "import pynvml; touch(f'site-packages/on_gpu.{os.getpid()}'); wait_for(f'seen{JOB}'); return pynvml.opened_by"
    )
    run = app.start("+x=0,1", env={"CUDA_VISIBLE_DEVICES": "0"})
    for job in range(2):
        wait_for_figure(app, job, lambda record: record["gpu_use_percent"])
    output = run.wait().output
    assert app.values() == [[], []]  # no rank has inherited an open NVML
    assert [(each["peak_gpu_memory_mb"], each["gpu_use_percent"]) for each in app.records()] == [(500, 20)] * 2
    assert "5% of a GPU's memory" in output and output.endswith("hydra.launcher.jobs_per_device=2\n")
