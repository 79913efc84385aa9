"""DDP training on the handwritten digits that ship with scikit-learn (E. Alpaydin and C. Kaynak, UCI).

python examples/digits/train.py -m model=linear,mlp optimizer=sgd,adam
python examples/digits/train.py -m -cn search
torchrun --standalone --nproc-per-node 2 examples/digits/train.py
"""

import logging
import os
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from sklearn.datasets import load_digits
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, random_split

import ddp_launcher

log = logging.getLogger(__name__)


def load_data(device):
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32).to(device), torch.tensor(labels).to(device))
    return random_split(digits, [0.8, 0.2], generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def accuracy(model, data):
    """Each rank scores its own part. A sampler would pad the parts to one length, and count some images twice."""
    images, labels = data.dataset[data.indices[dist.get_rank() :: dist.get_world_size()]]
    correct = (model(images).argmax(1) == labels).sum()
    dist.all_reduce(correct)
    return correct.item() / len(data)


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(cfg.seed)

    training, validation = load_data(device)
    sampler = DistributedSampler(training, seed=cfg.seed)
    model = DistributedDataParallel(instantiate(cfg.model).to(device))
    optimizer = instantiate(cfg.optimizer, params=model.parameters())
    for epoch in range(cfg.epochs):
        sampler.set_epoch(epoch)
        for images, labels in DataLoader(training, cfg.batch_size, sampler=sampler):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        score = accuracy(model.module, validation)
        ddp_launcher.log_metrics({"accuracy": score}, step=epoch)

    if dist.get_rank() == 0:
        log.info(f"validation accuracy {score:.4f}")
        torch.save(model.module.state_dict(), Path(HydraConfig.get().runtime.output_dir, "model.pt"))
    del model  # under torchrun, freeing it after its gloo group can deadlock
    dist.destroy_process_group()
    return score


if __name__ == "__main__":
    main()
