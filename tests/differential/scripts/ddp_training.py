import hydra
import torch
import torch.distributed as dist
from observe import RANK, differs_between_ranks, see
from torch.nn.parallel import DistributedDataParallel


@hydra.main(version_base="1.3", config_path=".", config_name="config")
def main(cfg):
    see(unseeded_draws_differ=differs_between_ranks("draw", torch.rand(4).tolist()))
    torch.manual_seed(cfg.seed + RANK)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), cfg.lr)
    for inputs in torch.randn(5, 8, 4):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
        optimizer.step()
    weights = model.module.weight.tolist()
    assert not differs_between_ranks("weights", weights)
    see(weights=weights)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    dist.destroy_process_group()
