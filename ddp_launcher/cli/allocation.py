"""What runs in an allocation of `hydra/launcher=ddp_slurm`: `batch DIR` once, and `task DIR` in each task."""

import os
import sys
from pathlib import Path

from ddp_launcher.backends.slurm.allocation import SlurmAllocation
from ddp_launcher.backends.slurm.batch_step import run_batch_step
from ddp_launcher.errors import LauncherError
from ddp_launcher.store.code import code_file


def run_task(allocation: SlurmAllocation) -> None:
    """Runs the user's command again, on the project as it was at submission."""
    from ddp_launcher.program.shutdown import exit_code
    from ddp_launcher.whole_script.replay import replay  # the batch step needs none of its slow imports

    sweep = allocation.sweep
    sweep.configs.restore()
    os.environ.update(sweep.restart)
    try:
        replay(code_file(allocation.sweep_dir, str(sweep.code.code)), sweep.manifest, allocation)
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
