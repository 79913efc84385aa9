"""Public learning curves as tasks to tune. Every score is an accuracy, and a cost of 1 is a task's mean training."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnxruntime


@dataclass(frozen=True)
class Key:
    low: float
    high: float
    is_log: bool = False

    def override(self, name):
        interval = f"interval({self.low},{self.high})"
        interval = f"int({interval})" if isinstance(self.low, int) else interval
        return f"{name}=tag(log,{interval})" if self.is_log else f"{name}={interval}"

    def place(self, value):
        low, high, value = map(math.log if self.is_log else float, (self.low, self.high, value))
        return (value - low) / (high - low)

    def draw(self, rng):
        if self.is_log:
            value = self.low * (self.high / self.low) ** rng.random()
            return round(value) if isinstance(self.low, int) else value
        return rng.randint(self.low, self.high) if isinstance(self.low, int) else rng.uniform(self.low, self.high)


@dataclass(frozen=True)
class Training:
    config: dict
    steps: Sequence[int]
    score_at: Callable[[int], float]  # by step
    cost: float
    fails: bool = False  # after its last step

    @property
    def score(self):
        return -math.inf if self.fails else self.score_at(self.steps[-1])


class Task:
    """`samples` are trainings of random configs. They say what a good config is, and give the scores a scale."""

    def __init__(self, name, keys, samples):
        self.name, self.keys = name, keys
        self.space = [key.override(name) for name, key in keys.items()]
        self._ranked = sorted((each for each in samples if not each.fails), key=lambda each: each.score)
        self._median, self._top = (self._ranked[at].score for at in (len(self._ranked) // 2, -1))

    def config(self, kind, seed):
        """A good config beats 85 to 95% of the samples that do not fail, and a bad one 5 to 15%."""
        share = {"good": 0.85, "bad": 0.05}[kind] + 0.1 * random.Random(f"{self.name} {seed}").random()
        return self._ranked[int(share * len(self._ranked))].config

    def scaled(self, score):
        """0 for the median sample, and 1 for the best."""
        return (score - self._median) / (self._top - self._median)


class Table(Task):
    """Real trainings. A draw gets the nearest one that its search has not had yet."""

    def __init__(self, name, keys, rows):
        mean = np.mean([row.cost for row in rows if not row.fails])
        self._rows = [replace(row, cost=row.cost / mean) for row in rows]
        super().__init__(name, keys, self._rows)
        self._places = np.array([self._place(row.config) for row in rows])

    def train(self, config, used):
        distances = ((self._places - self._place(config)) ** 2).sum(axis=1)
        distances[used] = math.inf
        used.append(nearest := int(distances.argmin()))
        return self._rows[nearest]

    def _place(self, config):
        return [key.place(config[name]) for name, key in self.keys.items()]


class Surrogate(Task):
    """One of LCBench's data sets, as YAHPO Gym's network predicts it. Each training has 52 epochs and the same cost."""

    def __init__(self, name, network, code):
        keys = {  # in the order of the network's inputs, after the epoch
            "batch_size": Key(16, 512, True),
            "learning_rate": Key(1e-4, 0.1, True),
            "momentum": Key(0.1, 0.99),
            "weight_decay": Key(1e-5, 0.1),
            "num_layers": Key(1, 5),
            "max_units": Key(64, 1024, True),
            "max_dropout": Key(0.0, 1.0),
        }
        self.keys, self._network, self._code, rng = keys, network, code, random.Random(name)
        configs = [{name: key.draw(rng) for name, key in keys.items()} for _ in range(1000)]
        scores = self._predict([(52, config) for config in configs])
        super().__init__(name, keys, [Training(c, [52], {52: s}.get, 1) for c, s in zip(configs, scores, strict=True)])

    def train(self, config, used):
        return Training(config, range(1, 53), lambda epoch: self._predict([(epoch, config)])[0], 1)

    def _predict(self, points):
        numbers = np.array([[epoch, *(config[name] for name in self.keys)] for epoch, config in points], np.float32)
        inputs = {"x_cat": np.full((len(points), 1), self._code, np.int32), "x_cont": numbers}
        return self._network.run(None, inputs)[0][:, 1].tolist()  # val_accuracy


class TooLarge:
    """Made up: the largest of four batch sizes would be the best, but it runs out of memory."""

    name = "too large"
    space = ("batch=32,64,128,256", "lr=tag(log,interval(1e-5,1e-1))")

    def config(self, kind, seed):
        return {"batch": 64, "lr": 3e-4}

    def train(self, config, used):
        loss = (math.log10(config["lr"]) + 3) ** 2 + 8 / config["batch"]
        return Training(config, [1], lambda step: -loss, 1, fails=config["batch"] == 256)


def lcbench(data, half):
    folder = data / "yahpo_data/lcbench"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    network = onnxruntime.InferenceSession(folder / "model.onnx", options)
    codes = json.loads((folder / "encoding.json").read_text())["OpenML_task_id"]
    names = json.loads((folder / "config_space.json").read_text())["hyperparameters"][0]["choices"]
    return [Surrogate(name, network, codes[name]) for name in names[half::2]]


def deberta(data, half):
    keys = {
        "num_train_epochs": Key(1, 4),
        "train_batch_size": Key(16, 64),
        "learning_rate": Key(1e-6, 1e-3, True),
        "warmup": Key(0.0, 0.6),
        "cls_drop_out": Key(0.0, 0.3),
    }
    name, rows = ("deberta-base", "deberta-v3-base")[half], []
    for row in _read(data / f"opda/data/deberta/{name}_tuning.results.jsonl"):
        row["warmup"] = min(0.6, row["warmup_steps"] * row["num_train_epochs"] / row["total_model_steps"])
        curve = dict(row["learning_curves"]["matched"])
        rows.append(Training({key: row[key] for key in keys}, list(curve), curve.get, row["num_train_epochs"]))
    return [Table(name, keys, rows)]


def imagenet(data, half):
    keys = {
        "epochs": Key(20, 100),
        "log2_batch_size": Key(7, 10),
        "lr": Key(5e-3, 50.0, True),
        "warmup": Key(0.0, 0.8),
        "momentum": Key(0.7, 1.0),
        "weight_decay": Key(1e-6, 1e-3, True),
        "label_smoothing": Key(0.0, 0.5),
    }
    name, rows = ("alexnet/alexnet", "convnext/convnext-tiny")[half], []
    for row in _read(data / f"opda/data/{name}_tuning.results.jsonl"):
        row |= {"warmup": row["lr_peak_epoch"] / row["epochs"], "log2_batch_size": int(math.log2(row["batch_size"]))}
        curve = {point["epoch"] + 1: point["top_1"] for point in row["learning_curve"]}
        fails = row["nan_train_loss"]  # in the epoch after its last point
        rows.append(Training({key: row[key] for key in keys}, list(curve), curve.get, len(curve) + fails, fails))
    return [Table(name, keys, rows)]


def _read(path):
    return map(json.loads, path.read_text().splitlines())
