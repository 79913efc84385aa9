"""Draws build/speed.png from the last run of compare.py."""

import json
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "ddp": "hydra/launcher=ddp",
    "run": "hydra-ddp run",
    "floor": "bare forks (the floor)",
    "hand-forked": "basic launcher, ranks forked by hand",
    "joblib": "joblib launcher, spawned ranks",
    "submitit": "submitit's local launcher",
    "torchrun": "loop over torchrun",
    "torchrunx": "torchrunx",
}

if __name__ == "__main__":
    seconds = json.loads(Path("build/compare.json").read_text())
    names = sorted(seconds, key=seconds.get, reverse=True)
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    colours = ["#1f6feb" if name in ("ddp", "run") else "#afb8c1" for name in names]
    bars = axes.barh([LABELS[name] for name in names], [seconds[name] for name in names], color=colours)
    axes.bar_label(bars, fmt="%.1f s", padding=3)
    axes.set(xlabel="seconds for 64 two-rank DDP jobs, whole command", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig("build/speed.png", dpi=110)
