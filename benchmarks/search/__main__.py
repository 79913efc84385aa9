"""What samplers and pruners are worth on public learning curves. docs/performance.md has the method and the data."""

import argparse
import json
import math
import statistics
import warnings
from pathlib import Path

import numpy as np
import optuna
import tasks
from replay import Replay

BUDGET = 20  # in mean trainings
BASELINE = {"sampler": "tpe", "budget_s": 90}
GRID = np.arange(1, BASELINE["budget_s"] + 1)
FAMILIES = {"LCBench": (tasks.lcbench, 3), "DeBERTa": (tasks.deberta, 90), "ImageNet": (tasks.imagenet, 30)}  # seeds
PRUNE = {"sampler": "prior", "pruner": {"_target_": "ddp_launcher.search.halving.HalvingPruner"}}
GP = {"sampler": {"_target_": "optuna.samplers.GPSampler"}}
METHODS = {
    "prior, pruned, good config": PRUNE,
    "prior, pruned, bad config": {**PRUNE, "config": "bad"},
    "prior, good config": {"sampler": "prior"},
    "prior, bad config": {"sampler": "prior", "config": "bad"},
    "TPE, good config first": {"sampler": "tpe", "enqueue": True},
    "TPE, median pruner": {"sampler": "tpe", "pruner": "median"},
    "GPSampler": GP,
}


def searches(data, task, seeds, options):
    """Those of Optuna's samplers are slow, and are kept in the data's folder. Delete them if the replay changes."""
    if options["sampler"] == "prior":
        return [Replay(task, seed, **options).run() for seed in seeds]
    path = data / f"searches-optuna-{optuna.__version__}.json"
    kept = json.loads(path.read_text()) if path.exists() else {}
    if (key := f"{task.name} {seeds} {options}") not in kept:
        kept[key] = [Replay(task, seed, **options).run() for seed in seeds]
        path.write_text(json.dumps(kept))
    return kept[key]


def progress(data, family, seeds, options):
    """For each search: the summed cost, and the best scaled score, after each of its trials."""
    for number, task in enumerate(family):
        first = 1000 * number  # tasks that drew alike would share their luck
        for trials in searches(data, task, range(first, first + seeds), options):
            costs, scores = np.array(trials).T
            yield costs.cumsum(), np.maximum.accumulate(np.fmax(task.scaled(scores), 0))


def factor(baseline, ends):
    """The cost at which the baseline's mean score reaches that of `ends`, over their mean cost. With a 90% interval."""

    def of(curves, ends):
        cost, score = ends.mean(axis=0)
        return np.interp(score, curves.mean(axis=0), GRID, right=math.inf) / cost

    def text(value):
        return f"{value:.1f}" if math.isfinite(value) else f"over {GRID[-1] / ends[:, 0].mean():.1f}"

    # The same seed has the same task and config in each method, so those are resampled together.
    rng, shape = np.random.default_rng(0), baseline.shape[:1]
    resampled = []
    for _ in range(1000):
        chosen = rng.integers(len(baseline), size=shape)
        own = chosen if len(ends) == len(baseline) else rng.integers(len(ends), size=len(ends))
        resampled.append(of(baseline[chosen], ends[own]))
    low, high = np.quantile(resampled, [0.05, 0.95], method="nearest")
    return f"{text(of(baseline, ends))} ({text(low)} to {text(high)})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds checkouts of slds-lmu/yahpo_data and nicholaslourie/opda")
    parser.add_argument("--deciding", action="store_true", help="replay the half of the tasks that is for decisions")
    arguments = parser.parse_args()
    data = arguments.data
    if not all((data / name).is_dir() for name in ("yahpo_data", "opda")):
        parser.error(f"{data} must hold the folders yahpo_data and opda. See docs/performance.md.")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)

    for name, (load, seeds) in FAMILIES.items():
        family = load(data, half=0 if arguments.deciding else 1)
        baseline = np.array([np.interp(GRID, *each) for each in progress(data, family, seeds, BASELINE)])
        print(f"{name}: TPE scores {baseline[:, BUDGET - 1].mean():.3f} with {BUDGET} trainings", flush=True)
        for method, options in METHODS.items():
            count = math.ceil(seeds / 6) if options is GP else seeds  # it takes seconds for a search
            runs = list(progress(data, family, count, {**options, "budget_s": BUDGET}))
            ends = np.array([(costs[-1], scores[-1]) for costs, scores in runs])
            (cost, score), trials = ends.mean(axis=0), statistics.mean(len(costs) for costs, _ in runs)
            details = f"score {score:.3f}, cost {cost:.1f}, {trials:.0f} trials, {len(runs)} searches"
            print(f"  {method:28} {factor(baseline, ends):28} {details}", flush=True)

    print("Failed trials of 40, when a quarter of the space fails")
    for method, options, seeds in [
        ("prior", {"sampler": "prior"}, 50),
        ("TPE", {"sampler": "tpe"}, 50),
        ("GPSampler", GP, 2),
    ]:
        runs = searches(data, tasks.TooLarge(), range(seeds), {**options, "n_trials": 40})
        failed = [sum(score == -math.inf for _, score in trials) for trials in runs]
        print(
            f"  {method:28} median {statistics.median(failed):g}, at most {max(failed)}, {seeds} searches", flush=True
        )


if __name__ == "__main__":
    main()
