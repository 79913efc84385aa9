"""What the user is told after `hydra-ddp resize`: the new limit, and whatever keeps the sweep above or below it."""

from ddp_launcher.coordinator.events import Resized
from ddp_launcher.coordinator.placement import Capacity


def describe_resize(resized: Resized, batch_size: int | None) -> str:
    """`batch_size` is the number of jobs that the sweeper has submitted together, if it works in batches."""
    n_jobs, running = resized.n_jobs, resized.running
    head = f"n_jobs is now {n_jobs or 'auto'}."
    if resized.is_halted:
        return f"{head} The sweep is ending, so no further job starts."
    if n_jobs and running > n_jobs:
        return f"{head} The {running} running jobs may finish. None starts until {running - n_jobs + 1} have ended."
    known = [capacity for capacity in resized.capacities if capacity]
    limits = [max(known)] if known else []  # of the smallest jobs
    if batch_size:
        limits.append(Capacity(batch_size, "the sweeper has submitted no more in this batch"))
    if limits and (n_jobs is None or min(limits).jobs < n_jobs):
        head += f" At most {min(limits).jobs} can run at once, since {min(limits).reason}."
    if len(known) < len(resized.capacities) and (n_jobs is None or running < n_jobs):
        head += " Further jobs start as far as the cluster grants their resources."
    return head
