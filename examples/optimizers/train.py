"""Three optimizers on three UCI data sets that ship with scikit-learn, each tuned alike on validation data.

hydra-ddp run examples/optimizers/train.py optimizer=sgd,adam,adagrad dataset=digits,wine,breast_cancer \
    hydra.sweep.dir=optimizers
hydra-ddp table optimizers --rows optimizer --cols dataset --show test_acc:max
"""

import hydra
import torch
from hydra.utils import instantiate
from sklearn import datasets
from torch.nn.functional import cross_entropy

import ddp_launcher


def load_data(name):
    """Training, validation and test data, the same in every run, and scaled by the training data alone."""
    features, labels = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([len(order) // 2, len(order) * 3 // 4])
    spread = features[parts[0]].std(0)
    features = ((features - features[parts[0]].mean(0)) / spread.where(spread > 0, 1)).float()
    return [(features[part], labels[part]) for part in parts]


@hydra.main(version_base="1.3", config_path="conf", config_name="config")
def main(cfg):
    (features, labels), (val_features, val_labels), (test_features, test_labels) = load_data(cfg.dataset)
    torch.manual_seed(cfg.seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(features.shape[1], 32), torch.nn.ReLU(), torch.nn.Linear(32, int(labels.max()) + 1)
    )
    optimizer = instantiate(cfg.optimizer, params=model.parameters())
    for epoch in range(cfg.epochs):
        for batch in torch.randperm(len(labels)).split(cfg.batch_size):
            optimizer.zero_grad()
            cross_entropy(model(features[batch]), labels[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            val_loss = cross_entropy(model(val_features), val_labels)
            test_acc = 100 * (model(test_features).argmax(1) == test_labels).float().mean()
        # Only val_loss chooses. The table reads test_acc at the epoch that val_loss has chosen.
        ddp_launcher.log_metrics({"val_loss": val_loss, "test_acc": test_acc}, step=epoch)


if __name__ == "__main__":
    main()
