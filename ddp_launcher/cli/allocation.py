"""What runs in an allocation of `hydra/launcher=ddp_slurm`: `batch DIR` once, and `task DIR` in each task."""

import sys
from pathlib import Path

from ddp_launcher.backends.slurm import orders
from ddp_launcher.backends.slurm.batch_step import run_batch_step
from ddp_launcher.errors import LauncherError


def run_task(allocation: orders.Allocation) -> None:
    """The user's own command again, on the project as it was then."""
    from ddp_launcher.app.launcher_pass import LauncherPass
    from ddp_launcher.program.script import run_as_main

    orders.current, snapshot = allocation, allocation.orders.snapshot
    snapshot.restore()
    if snapshot.options is None:
        run_as_main(snapshot.script)
    else:
        LauncherPass(snapshot.script, snapshot.options).run()


if __name__ == "__main__":
    role, folder = sys.argv[1:]
    try:
        sys.exit({"batch": run_batch_step, "task": run_task}[role](orders.Allocation(Path(folder))))
    except LauncherError as error:
        sys.exit(str(error))
