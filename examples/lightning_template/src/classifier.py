"""The model and the data, which the configs name by `_target_`."""

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch):
        points, labels = batch
        return torch.nn.functional.cross_entropy(self.layer(points), labels)

    def validation_step(self, batch):
        self.log("val/acc", self._accuracy(*batch), sync_dist=True)

    def test_step(self, batch):
        self.log("test/acc", self._accuracy(*batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def _accuracy(self, points, labels):
        return (self.layer(points).argmax(1) == labels).float().mean()


class Points(lightning.LightningDataModule):
    """Random points, labelled by the sign of their sum."""

    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        return self._loader(seed=0)

    def val_dataloader(self):
        return self._loader(seed=1)

    def test_dataloader(self):
        return self._loader(seed=2)

    def _loader(self, seed):
        points = torch.randn(256, 8, generator=torch.Generator().manual_seed(seed))
        return DataLoader(TensorDataset(points, (points.sum(1) > 0).long()), self.batch_size)
