"""What runs in an allocation of `hydra/launcher=ddp_slurm`: `batch DIR` once, and `task DIR` in each task."""

import os
import sys
from pathlib import Path

from ddp_launcher.backends.slurm.allocation import SlurmAllocation
from ddp_launcher.backends.slurm.batch_step import run_batch_step
from ddp_launcher.errors import LauncherError


def run_task(allocation: SlurmAllocation) -> None:
    """Runs the user's command again, on the project as it was at submission."""
    from ddp_launcher.app.replay import replay  # the batch step needs none of its slow imports
    from ddp_launcher.program.shutdown import exit_code

    snapshot = allocation.sweep.snapshot
    snapshot.restore()
    os.environ.update(allocation.sweep.restart)
    try:
        replay(snapshot.script, snapshot.options, allocation)
    except BaseException as error:
        # The script may fail after a sweep that went well, and srun's own exit code would not prove that.
        if exit_code(error) == 1:
            allocation.write_note("error", b"")
        raise


if __name__ == "__main__":
    role, folder = sys.argv[1:]
    allocation = SlurmAllocation(Path(folder), int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
    try:
        sys.exit({"batch": run_batch_step, "task": run_task}[role](allocation))
    except LauncherError as error:
        sys.exit(str(error))
