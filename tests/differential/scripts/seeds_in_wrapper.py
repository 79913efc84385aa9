import random

import hydra
import numpy
import torch
from observe import RANK, see


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(python=random.random(), numpy=numpy.random.rand(), torch=torch.rand(2).tolist())
    see(dtype=torch.get_default_dtype(), precision=torch.get_float32_matmul_precision())
    see(deterministic=torch.are_deterministic_algorithms_enabled(), grad=torch.is_grad_enabled())
    see(threads=torch.get_num_threads(), sharing=torch.multiprocessing.get_sharing_strategy())
    see(start_method=torch.multiprocessing.get_start_method())


def cli():
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(40 + RANK)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(2)
    torch.multiprocessing.set_start_method("spawn")
    torch.multiprocessing.set_sharing_strategy("file_system")
    with torch.no_grad():
        main()


if __name__ == "__main__":
    cli()
