"""Hydra's Optuna sweeper. It draws once for each trial, and rank 0's return value is the objective.

python examples/frameworks/optuna_search.py -m
"""

import hydra
import torch
import toy


@hydra.main(version_base="1.3", config_path=".", config_name="search")
def main(cfg):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loss = toy.fit(model, torch.optim.SGD(model.parameters(), cfg.lr), toy.loader())
    toy.report(cfg.lr, model.parameters())
    return loss


if __name__ == "__main__":
    main()
