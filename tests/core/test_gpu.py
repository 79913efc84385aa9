"""These need real GPUs."""

import os

import pytest

from ddp_launcher.node.devices import find_devices

POOL = find_devices(os.environ)


def needs_gpus(count):
    return pytest.mark.skipif(len(POOL) < count, reason=f"needs {count} GPU(s), and this machine has {len(POOL)}")


@pytest.fixture
def gpu_app(app):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch that can use this machine's GPUs")
    app.env["CUDA_VISIBLE_DEVICES"] = ",".join(POOL)
    return app


@pytest.mark.parametrize("start_method", ["warm", "spawn"])
@pytest.mark.parametrize("ranks", [pytest.param(1, marks=needs_gpus(1)), pytest.param(2, marks=needs_gpus(2))])
def test_nccl_all_reduce(gpu_app, ranks, start_method):
    gpu_app.write(
        """
        total = torch.ones(1, device="cuda")
        dist.all_reduce(total)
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
