"""How many of a sweep's jobs would fit on one GPU together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord

_USABLE_MEMORY = 0.8  # of a card. The rest is for peaks that came between two samples.
_MOST_JOBS_PER_DEVICE = 8


@dataclass(frozen=True)
class Packing:
    jobs_per_device: int
    memory_percent: int  # of a card, for the job that took the most
    use_percent: int  # for the busiest job


def suggest_packing(records: Sequence[JobRecord]) -> Packing | None:
    """None unless all the measured jobs were small, and more of them could have run at once."""
    measured = [record for record in records if record.peak_gpu_memory_mb and record.gpu_total_memory_mb]
    # A job's use is known only if it had its cards to itself, so nothing is suggested where jobs share them already.
    uses = [record.gpu_use_percent for record in measured if record.gpu_use_percent is not None]
    done = [record for record in records if record.status == JobStatus.DONE and record.devices]
    if not done or any(record.gpu_use_percent is None for record in done) or not uses:
        return None
    if any("out of memory" in (record.failure or "").lower() for record in records):
        return None
    memory_share = max((record.peak_gpu_memory_mb or 0) / (record.gpu_total_memory_mb or 1) for record in measured)
    leases = [device for record in records for device in record.devices]
    turns = math.ceil(len(leases) / len(set(leases)))  # how many jobs a device has run, one after the other
    count = min(int(_USABLE_MEMORY / memory_share), 100 // max(1, *uses), turns, _MOST_JOBS_PER_DEVICE)
    return Packing(count, math.ceil(100 * memory_share), max(uses)) if count > 1 else None
