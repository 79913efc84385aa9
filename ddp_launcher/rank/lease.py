"""A rank's view of its job's devices."""

import os
import sys

from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.settings.variables import DEVICE_LISTS, device_names

# The first of this rank's own devices, counted within the job's. None without devices, and outside a rank.
own_device: int | None = None


def take(assignment: Assignment) -> None:
    global own_device
    if assignment.has_devices:
        own_device = int(assignment.environment["LOCAL_RANK"]) * assignment.job.devices_per_rank


def warn_if_left(assignment: Assignment) -> None:
    """Only warns: restoring the variable has no effect once the script has called `torch.cuda.is_available()`."""
    if own_device != 0:
        return
    leased = next(assignment.environment[name] for name in DEVICE_LISTS if name in assignment.environment)
    for name in DEVICE_LISTS:
        now = os.environ.get(name, "")
        if now != assignment.environment.get(name) and not set(device_names(now)) <= set(device_names(leased)):
            print(
                f"Warning: the script sets {name}={now}, but this job has leased {leased}, so jobs may share a "
                "device. Drop that line, and name the devices in hydra.launcher.devices.",
                file=sys.stderr,
            )
