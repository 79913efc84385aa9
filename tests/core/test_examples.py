import os
import re
import sys

import pytest
import torch

from harness import ROOT, free_ports


@pytest.mark.quick
def test_all_reduce(app):
    app.script = ROOT / "examples/all_reduce/train.py"
    app.run("scale=1,10", nproc_per_node=2, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert app.values() == [3, 30]


def test_job_env(app):
    app.script = ROOT / "examples/job_env/train.py"
    app.run("env=one_thread,two_threads", launcher=None)
    threads = min(2, len(os.sched_getaffinity(0)))
    assert app.values() == ["job0-lr0.1: 1 thread(s)", f"job1-lr0.1: {threads} thread(s)"]


def test_digits_trains_as_under_torchrun(app):
    app.script = ROOT / "examples/digits/train.py"
    app.env["OMP_NUM_THREADS"] = "1"
    app.run("model=linear,mlp", launcher=None, n_jobs=2)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_ports(1)}"]
    output = app.spawn([*torchrun, app.script, "hydra.run.dir=reference"]).wait().output
    assert min(app.values()) > 0.9
    assert f"validation accuracy {app.values()[1]:.4f}" in output
    swept, reference = (torch.load(app.folder / name / "model.pt") for name in ("sweep/1", "reference"))
    torch.testing.assert_close(swept, reference, rtol=0, atol=0)


def test_optimizers_end_in_a_table(app):
    app.script = ROOT / "examples/optimizers/train.py"
    small = ["epochs=2", "hydra.sweeper.n_trials=1", "hydra.sweeper.final_params.seed='100,101'"]
    output = app.run("optimizer=sgd,adam,adagrad", "dataset=wine", *small, launcher=None)
    options = ["--rows", "optimizer", "--cols", "dataset", "--show", "test_acc:max"]
    assert f"hydra-ddp table {app.sweep_dir} {' '.join(options[:-1])}" in output
    table = app.spawn([sys.executable, "-m", "ddp_launcher", "table", app.sweep_dir, *options]).wait().output
    assert re.findall(r"^(\w+) +[\d.]+ ± ", table, re.MULTILINE) == ["sgd", "adam", "adagrad"]
