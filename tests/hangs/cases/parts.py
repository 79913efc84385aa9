"""What the cases share: their registry, a small model and some data."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import lightning
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

# How long a healthy case looks stuck. It must be well above the time after which a deadlock is ended.
SLOW_S = 35


@dataclass
class Case:
    function: Callable[[int], None]
    ranks: int
    forms_own_group: bool


CASES = {}


def case(ranks=2, forms_own_group=False, needs=()):
    """Registers a function of the rank. Unless it forms its own, the default group is ready when it is called.

    The tests skip a case if torch lacks what it `needs`: see FEATURES in test_hangs.py.
    """

    def register(function):
        CASES[function.__name__] = Case(function, ranks, forms_own_group)
        return function

    return register


def slow_work():
    time.sleep(SLOW_S)


def monitor():
    while True:
        print("memory: fine")
        time.sleep(1)


def batch():
    return torch.randn(2, 4)


def loader(batches=2, **options):
    return DataLoader(torch.randn(2 * batches, 4), batch_size=2, **options)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))


def sharded_network():
    from torch.distributed.fsdp import fully_shard  # here, since an older torch lacks it

    model, mesh = network(), init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, inputs):
        return self.network(inputs).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trainer(**options):
    """With Lightning's progress bar, whose monitor thread a real job has too."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=2, **quiet, **options)
