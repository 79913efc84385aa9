"""The machinery of hydra-ddp-launcher. `__all__` lists its public Python names."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

__all__ = ["Ranks", "init", "load_results", "log_metrics"]


class Ranks(NamedTuple):
    rank: int
    local_rank: int
    world_size: int


def init(backend: str = "auto", timeout_s: float = 600) -> Ranks:
    """Join the default process group under mpirun, srun, torchrun, a sweep, or alone.

    Sets torch's variables from the scheduler's and selects this rank's GPU. Calling it again is harmless.
    `backend` is nccl with a GPU, else gloo; `timeout_s` bounds the search for rank 0.
    """
    from ddp_launcher.single_run import join

    return Ranks(*join(backend, timeout_s))


def log_metrics(metrics: Mapping[str, Any], step: int | None = None) -> None:
    """Record numbers or one-element tensors. Call it on all ranks, or on rank 0 alone; outside a sweep it does nothing.

    Rank 0's values go to metrics.jsonl in the job's folder, and to the sweeper. If that prunes the job, it ends here.
    Without a `step`, a call gets the one after the highest that any of its metrics has had.
    """
    if "DDP_JOB_NUM" in os.environ:
        from ddp_launcher.rank.metrics.log import log

        log(metrics, step)


def load_results(
    dir: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *more_dirs: str | os.PathLike[str],
    mean_over: str | Sequence[str] | None = None,
    all: bool = False,
    unpickle: bool = False,
) -> list[dict[str, Any]]:
    """One flat dict for each job of the sweeps in these folders, ready for `pandas.DataFrame`.

    With several folders, given one by one or as a list, the column `sweep` names each job's.
    With `mean_over`, a key such as "seed" or a list of keys, it gives one dict for each config: `n`, and for each
    result `X` its mean as `X`, and `X.std`. `all=True` adds the jobs that later runs have superseded.
    A returned value that is no plain data is given as text. `unpickle=True` loads it, so trust the folder.
    """
    from pathlib import Path

    from ddp_launcher.backends.queue import is_live
    from ddp_launcher.results.queries import load_results

    keys = [mean_over] if isinstance(mean_over, str) else mean_over or ()
    dirs = map(Path, [*([dir] if isinstance(dir, str | os.PathLike) else dir), *more_dirs])
    return load_results({each: is_live(each) for each in dirs}, mean_over=keys, every_job=all, unpickle=unpickle)
