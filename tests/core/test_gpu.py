"""These need real GPUs. `make test` skips them without one; `make test-gpu` sets REQUIRE_GPU, and fails."""

import functools
import os
import subprocess
import sys

import pytest

from ddp_launcher.node.devices import find_devices, identify, used_by_others
from harness import wait_until

POOL = find_devices(os.environ)
GIB = 2**30


def needs_gpus(count):
    return pytest.mark.skipif(len(POOL) < count, reason=f"needs {count} GPUs, and this machine has {len(POOL)}")


def ask_torch(expression):
    """In a process of its own, so that this one holds no GPU."""
    environ = {**os.environ, "CUDA_VISIBLE_DEVICES": POOL[0]}
    return subprocess.check_output([sys.executable, "-c", f"import torch; print({expression})"], env=environ, text=True)


def free_memory():
    return int(ask_torch("torch.cuda.mem_get_info()[0]"))


@functools.cache
def what_is_missing():
    if not POOL:
        return "needs a GPU, and this machine shows none"
    if ask_torch("torch.cuda.is_available()").strip() != "True":
        return f"needs a build of torch that can use this machine's GPUs, and {sys.executable} has another"
    return None


@pytest.fixture
def gpu_app(app):
    if missing := what_is_missing():
        if os.environ.get("REQUIRE_GPU"):
            pytest.exit(f"make test-gpu {missing}", returncode=1)
        pytest.skip(missing)
    app.env.update({name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")})
    app.env["CUDA_VISIBLE_DEVICES"] = ",".join(POOL)
    app.env["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH")  # the harness hides the driver from other tests
    return app


@pytest.fixture
def one_gpu_app(gpu_app):
    for name in gpu_app.env.keys() & {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"}:
        gpu_app.env[name] = POOL[0]
    return gpu_app


def test_warm_ranks_compute_on_cuda(one_gpu_app):
    one_gpu_app.library("witness")
    one_gpu_app.write(
        "return [witness.IMPORTED_BY != os.getpid(), torch.ones(3, device='cuda').sum().item()]",
        top="import witness",
        torch=True,
    )
    one_gpu_app.run("+x=1,2,3")
    assert one_gpu_app.values() == [[True, 3]] * 3


@pytest.mark.parametrize("start_method", ["warm", "spawn"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=needs_gpus(2))])
def test_nccl_all_reduce(gpu_app, ranks, start_method):
    gpu_app.write(
        """
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
        assert dist.group.WORLD.bound_device_id == total.device
        note(seen=[dist.get_backend(), torch.cuda.current_device(), torch.cuda.device_count(), total.item()])
        return total
        """,
        guard="import atexit; atexit.register(lambda: note(launcher_used_cuda=torch.cuda.is_initialized()))",
        torch=True,
    )
    gpu_app.run("+x=1,2", nproc_per_node=ranks, init_process_group=True, start_method=start_method)
    assert gpu_app.facts("seen") == [["nccl", rank, ranks, ranks] for rank in range(ranks)] * 2
    assert gpu_app.facts("launcher_used_cuda") == [False]


@needs_gpus(2)
def test_jobs_that_overlap_have_different_gpus(gpu_app):
    gpu_app.write(
        "touch(str(JOB)); wait_for('0', '1'); return str(torch.cuda.get_device_properties(0).uuid)", torch=True
    )
    gpu_app.run("+x=1,2")
    assert len(set(gpu_app.values())) == 2


def test_two_gloo_ranks_reduce_cuda_tensors_on_one_gpu(one_gpu_app):
    one_gpu_app.write(
        """
        dist.init_process_group("gloo")
        total = torch.tensor([RANK + 1.0], device="cuda:0")
        dist.all_reduce(total)
        note(total=total.item())
        """,
        torch=True,
    )
    one_gpu_app.run(f"+hydra.job.env_set.CUDA_VISIBLE_DEVICES='{POOL[0]}'", nproc_per_node=2)
    assert one_gpu_app.facts("total") == [3, 3]


def test_two_jobs_share_a_gpu(one_gpu_app):
    one_gpu_app.write(
        "held = torch.ones(1, device='cuda'); touch(str(JOB)); wait_for('0', '1'); return held.item()", torch=True
    )
    one_gpu_app.run("+x=1,2", jobs_per_device=2)
    assert one_gpu_app.values() == [1, 1]


def test_a_job_that_ran_out_of_memory_has_all_of_it_on_its_retry(one_gpu_app):
    one_gpu_app.write(
        f"""
        held = []
        try:
            while ATTEMPT == 0:
                held.append(torch.empty({GIB}, dtype=torch.uint8, device="cuda"))
        except torch.cuda.OutOfMemoryError:
            note(ran_out=True)
            raise
        return torch.empty({free_memory() * 2 // 3}, dtype=torch.uint8, device="cuda").is_cuda
        """,
        torch=True,
    )
    one_gpu_app.run(max_restarts=1)
    assert one_gpu_app.facts("ran_out") == [True]
    assert [(record["value"], record["attempts"]) for record in one_gpu_app.records()] == [(True, 2)]


HOLD = "held = torch.empty({size}, dtype=torch.uint8, device='cuda'); note(); wait_for('go')"


def test_memory_is_free_again_after_the_launcher_is_killed(one_gpu_app):
    before = free_memory()
    run = one_gpu_app.write(HOLD.format(size=before // 2), torch=True).start(grace_s=1)
    one_gpu_app.wait_for_notes(1)
    assert free_memory() < before * 0.6
    run.process.kill()
    run.wait(-9)
    wait_until(lambda: free_memory() > before * 0.9, "the memory to be free")


def test_the_driver_and_torch_mean_the_same_card(one_gpu_app):
    identity = identify(POOL, os.environ)[POOL[0]]
    if not identity.startswith("GPU-"):
        pytest.skip("compares the UUID of a whole NVIDIA GPU")
    assert identity == f"GPU-{ask_torch('torch.cuda.get_device_properties(0).uuid').strip()}"
    run = one_gpu_app.write(HOLD.format(size=1), torch=True).start()
    one_gpu_app.wait_for_notes(1)
    assert POOL[0] in used_by_others(POOL, os.environ)
    one_gpu_app.touch("go")
    run.wait()


@pytest.mark.parametrize("jobs_per_device", [1, 2])
def test_a_job_records_its_own_gpu_memory_and_the_use_of_a_card_that_is_its_own(one_gpu_app, jobs_per_device):
    """In a container, this needs a driver that lists the container's process ids, or `--pid=host`."""
    one_gpu_app.write(
        f"""
        held = torch.empty((1 + 2 * JOB) * {GIB}, dtype=torch.uint8, device="cuda")
        matrix, end = torch.ones(4096, 4096, device="cuda"), time.monotonic() + 15
        while time.monotonic() < end:
            (matrix @ matrix).sum().item()
        """,
        torch=True,
    )
    one_gpu_app.run("+x=0,1", jobs_per_device=jobs_per_device)
    small, large = one_gpu_app.records()
    assert small["peak_gpu_memory_mb"] > 1024
    assert large["peak_gpu_memory_mb"] - small["peak_gpu_memory_mb"] == pytest.approx(2048, abs=100)
    if jobs_per_device == 1 and not POOL[0].startswith("MIG-"):
        assert small["gpu_use_percent"] > 50
    else:
        assert small["gpu_use_percent"] is None
