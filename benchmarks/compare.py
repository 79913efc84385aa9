"""The same sweep under each contender, whole command, side by side. Then the other workloads.

Names as arguments choose contenders and workloads.
"""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from measure import CORES, HERE, ROUNDS, TORCHRUN, run_sweep, spread, sweep, timed
from workloads import WORKLOADS

SLOW_S = 120  # a contender that takes longer runs once
SCRIPTS = HERE / "contenders"


def hydra(script, launcher, *overrides):
    return lambda jobs, at_once: sweep(SCRIPTS / script, launcher, jobs, *(o.format(at_once) for o in overrides))


def script(name):
    return lambda jobs, at_once: [sys.executable, SCRIPTS / name, jobs, at_once]


def torchrun_loop(jobs, at_once):
    loop = f'seq 0 {jobs - 1} | xargs -P {at_once} -n 1 "$@"'
    return ["sh", "-c", loop, "sh", *TORCHRUN, SCRIPTS / "torchrun_job.py"]


N_JOBS = "hydra.launcher.n_jobs={}"
# name -> (its command, the sweep sizes that it runs)
CONTENDERS = {
    "ddp": (hydra("ddp.py", "ddp", "hydra.launcher.nproc_per_node=2", N_JOBS), (16, 64)),
    "run": (lambda jobs, at_once: run_sweep(SCRIPTS / "ddp.py", jobs, N_JOBS.format(at_once)), (16, 64)),
    "joblib": (hydra("joblib_spawn.py", "joblib", N_JOBS), (16, 64)),
    # It starts a whole batch at once, and has no other limit.
    "submitit": (
        hydra(
            "submitit_local.py", "submitit_local", "hydra.launcher.tasks_per_node=2", "hydra.sweeper.max_batch_size={}"
        ),
        (16, 64),
    ),
    "torchrun": (torchrun_loop, (64,)),
    "torchrunx": (script("torchrunx_loop.py"), (64,)),
    "hand-forked": (hydra("basic_fork.py", "basic"), (64,)),
    "floor": (script("floor.py"), (16, 64)),
    "ddp-empty": (hydra("empty.py", "ddp", N_JOBS), (100,)),
    "joblib-empty": (hydra("empty.py", "joblib", N_JOBS), (100,)),
}
SIZES = sorted({jobs for _, sizes in CONTENDERS.values() for jobs in sizes})
IMPORTS_FOR_EACH_JOB = ("joblib", "submitit", "torchrun", "torchrunx")


def timed_sweep(name, jobs, at_once):
    took, results = timed(CONTENDERS[name][0](jobs, at_once))
    if len(results) != jobs:
        raise SystemExit(f"{name} gave {len(results)} results for {jobs} jobs")
    return took, results


def best_concurrency(name):
    """From a short trial of each candidate, unless $AT_ONCE names it."""
    if name == "hand-forked":  # the basic launcher runs one job at a time
        return 1
    if "AT_ONCE" in os.environ:
        return int(os.environ["AT_ONCE"])
    jobs = 2 * CORES * (1 if name in IMPORTS_FOR_EACH_JOB else 16)
    candidates = sorted({max(1, CORES // 2), CORES, 2 * CORES})
    trials = {at_once: timed_sweep(name, jobs, at_once)[0] for at_once in candidates}
    print(f"{name}: {jobs} jobs took", ", ".join(f"{s:.1f} s at {n} at once" for n, s in trials.items()), flush=True)
    return min(trials, key=trials.get)


def measure(names):
    at_once = {name: best_concurrency(name) for name in names}
    seconds, reference = defaultdict(list), {}
    for _ in range(ROUNDS):
        for jobs in SIZES:
            for name in names:
                _, sizes = CONTENDERS[name]
                if jobs in sizes and max(seconds[name, jobs], default=0) < SLOW_S:
                    took, results = timed_sweep(name, jobs, at_once[name])
                    if results != reference.setdefault(jobs, results):
                        raise SystemExit(f"{name} gave other results for {jobs} jobs")
                    seconds[name, jobs].append(took)
                    print(f"{name}, {jobs} jobs: {took:.1f} s", flush=True)
    return at_once, seconds


def report(at_once, seconds):
    print("\n| Contender | Jobs | At once | Median (range) | Its time / ours |\n|---|---|---|---|---|")
    for (name, jobs), runs in seconds.items():
        ours = next(filter(None, (seconds.get((each, jobs)) for each in ("ddp", "ddp-empty", "run"))), None)
        ratio = f"{median(runs) / median(ours):.2f}" if ours else ""
        print(f"| {name} | {jobs} | {at_once[name]} | {spread(runs)} | {ratio} |")
    Path("build").mkdir(exist_ok=True)
    saved = {name: median(runs) for (name, jobs), runs in seconds.items() if jobs == 64}
    Path("build/compare.json").write_text(json.dumps(saved))


if __name__ == "__main__":
    known = [*CONTENDERS, *WORKLOADS]
    if unknown := set(sys.argv[1:]) - set(known):
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    chosen = sys.argv[1:] or known
    if contenders := [name for name in chosen if name in CONTENDERS]:
        report(*measure(contenders))
    for name in chosen:
        if name in WORKLOADS:
            WORKLOADS[name]()
            sys.stdout.flush()
