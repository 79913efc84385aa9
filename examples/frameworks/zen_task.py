"""hydra-zen, which wraps Hydra's entry point and keeps its configs in Python.

python examples/frameworks/zen_task.py -m lr=0.1,0.01
"""

import torch
import toy
from hydra_zen import builds, make_config, store, zen


def train(model, lr):
    model = torch.nn.parallel.DistributedDataParallel(model)
    loss = toy.fit(model, torch.optim.SGD(model.parameters(), lr), toy.loader())
    toy.report(lr, model.parameters())
    return loss


config = make_config(
    hydra_defaults=["_self_", {"override hydra/launcher": "ddp"}],
    hydra={"launcher": {"nproc_per_node": 2, "devices_per_rank": 0, "init_process_group": True}},
    model=builds(torch.nn.Linear, 4, 1),
    lr=0.1,
)
store(config, name="zen")
store.add_to_hydra_store()

if __name__ == "__main__":
    zen(train).hydra_main(config_name="zen", config_path=None, version_base="1.3")
