import os

import hydra
import torch
from observe import RANK, see
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return [index, torch.rand(()).item(), __name__, os.environ["RANK"], os.environ["SET_UNDER_GUARD"]]


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    torch.manual_seed(cfg.seed + RANK)
    see(samples=list(DataLoader(Samples(), batch_size=None, num_workers=1)))


if __name__ == "__main__":
    os.environ["SET_UNDER_GUARD"] = "yes"
    torch.multiprocessing.set_start_method("spawn")
    main()
