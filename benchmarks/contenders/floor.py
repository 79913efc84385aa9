"""The floor: bare forks of a warm process, with no config, logs or supervision. Arguments: jobs, concurrency."""

import contextlib
import gc
import importlib
import os
import socket
import sys

import torch._dynamo
import torch.distributed as dist

job = importlib.import_module(os.environ.get("JOB", "job"))


def start(index):
    # Listening before the fork, so that rank 1 never backs off.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        for rank in range(2):
            if os.fork() == 0:
                fd = listener.detach() if rank == 0 else None
                store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=fd)
                job.run(index, store=store, rank=rank, world_size=2)
                os._exit(0)


if __name__ == "__main__":
    jobs, concurrency = map(int, sys.argv[1:])
    with contextlib.suppress(ImportError):
        import torch.profiler._cupti_monitor  # noqa: F401  # the optimiser imports it at its first step
    gc.freeze()
    for index in range(jobs + concurrency):
        if index >= concurrency:
            os.wait()
            os.wait()
        if index < jobs:
            start(index)
