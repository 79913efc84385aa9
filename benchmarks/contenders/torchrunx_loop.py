"""torchrunx, from a pool of processes. Arguments: jobs, concurrency."""

import os
import sys
from concurrent.futures import ProcessPoolExecutor

import job
import torchrunx


def launch(index):
    variables = {name: os.environ[name] for name in ("RESULTS", "OMP_NUM_THREADS", "GLOO_SOCKET_IFNAME")}
    launcher = torchrunx.Launcher(["localhost"], workers_per_host=2, backend="gloo", extra_env_vars=variables)
    launcher.set_logging_handlers(None).run(job.train, index)


if __name__ == "__main__":
    with ProcessPoolExecutor(int(sys.argv[2])) as pool:
        list(pool.map(launch, range(int(sys.argv[1]))))
