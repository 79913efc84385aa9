"""The machinery of hydra-ddp-launcher. `init` and `Ranks` are its only public Python names."""

from typing import NamedTuple

__all__ = ["Ranks", "init"]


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
