"""What the examples share: data that differs by rank, and a line that shows whether the ranks trained as one."""

import logging
import os

import torch
from torch.utils.data import DataLoader, TensorDataset

log = logging.getLogger(__name__)


def inputs():
    return torch.randn(32, 4, generator=torch.Generator().manual_seed(int(os.environ["RANK"])))


def loader():
    return DataLoader(TensorDataset(inputs(), inputs().sum(1, keepdim=True)), batch_size=8)


def fit(model, optimizer, batches, backward=torch.Tensor.backward):
    device = next(model.parameters()).device
    for x, y in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x.to(device)), y.to(device))
        backward(loss)
        optimizer.step()
    return loss.item()


def report(lr, weights):
    checksum = sum(weight.detach().double().sum().item() for weight in weights)
    log.info(f"lr={lr} data={inputs().sum():.6f} weights={checksum:.12f}")
