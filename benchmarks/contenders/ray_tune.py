"""Under Ray Tune with Ray Train, on a running cluster. Arguments: jobs, concurrency."""

import os
import sys

import job
import ray
from ray import train, tune
from ray.train.torch import TorchTrainer

FOLDER = os.getcwd()


def trial(config):
    trainer = TorchTrainer(
        lambda: job.train(config["index"]),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(name=f"job{config['index']}", storage_path=FOLDER),
    )
    trainer.fit()


if __name__ == "__main__":
    jobs, concurrency = map(int, sys.argv[1:])
    variables = {name: os.environ[name] for name in ("RESULTS", "PYTHONPATH", "OMP_NUM_THREADS")}
    ray.init("auto", runtime_env={"env_vars": variables})
    tune.Tuner(
        trial,
        param_space={"index": tune.grid_search(range(jobs))},
        tune_config=tune.TuneConfig(max_concurrent_trials=concurrency),
        run_config=tune.RunConfig(storage_path=FOLDER),
    ).fit()
