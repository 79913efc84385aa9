"""Tiny and Lightning jobs, one job, searches and Ray, each beside its peer in the same run."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from statistics import mean, median

from omegaconf import OmegaConf

from ddp_launcher import load_results
from ddp_launcher.store.records import read_sweep
from measure import CORES, ENVIRONMENT, HERE, ROUNDS, TORCHRUN, alternate, run_sweep, spread, started, sweep, timed

APP = HERE / "contenders/ddp.py"
TWO_RANKS = "hydra.launcher.nproc_per_node=2"
AT_ONCE = f"hydra.launcher.n_jobs={CORES}"
SLOTS = 4


def further_ms(seconds, name, few, many):
    return (median(seconds[name, many]) - median(seconds[name, few])) / (many - few) * 1000


def beside_the_floor(title, job, few, many):
    """Two sizes of sweep, so that the start and each further job can be told apart."""
    commands = {}
    for jobs in (few, many):
        commands["floor", jobs] = [sys.executable, HERE / "contenders/floor.py", jobs, CORES]
        commands["run", jobs] = run_sweep(APP, jobs, AT_ONCE)
        commands["ddp", jobs] = sweep(APP, "ddp", jobs, TWO_RANKS, AT_ONCE)
    seconds = alternate(commands, JOB=job)
    for (name, jobs), runs in seconds.items():
        ratio = median(runs) / median(seconds["floor", jobs])
        print(f"{jobs} {title} jobs, {name}: {spread(runs)}, {ratio:.2f} times the floor")
    further = {name: further_ms(seconds, name, few, many) for name, _ in commands}
    for name, ms in further.items():
        print(f"Each further {title} job, {name}: {ms:.0f} ms, {ms / further['floor']:.2f} times the floor")


def tiny():
    beside_the_floor("tiny", "job", 16, 256)


def lightning():
    beside_the_floor("Lightning", "lightning_job", 2, 32)


def one_job():
    ours, theirs = alternate({"run": run_sweep(APP, 1), "torchrun": [*TORCHRUN, APP, "+index=0"]}).values()
    print(f"One job: hydra-ddp run {spread(ours)}, torchrun {spread(theirs)}, {median(ours) / median(theirs):.2f}")


def sleeping_search(sweeper, trials):
    """Python's arguments for a search whose trials sleep for 1 to 10 s."""
    options = [f"hydra.sweeper.n_trials={trials}", f"hydra.sweeper.n_jobs={SLOTS}", f"hydra.launcher.n_jobs={SLOTS}"]
    options += ["hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=0", "+seconds=tag(log,interval(1,10))"]
    return [HERE / "probes/sleeper.py", "-m", "hydra/launcher=ddp", f"hydra/sweeper={sweeper}", *options]


def busy_share(results):
    """The share of the slots' time in which trials ran, until the last trial started."""
    spans = [list(map(float, text.split())) for text in results.values()]
    first, last = min(spans)[0], max(spans)[0]
    return sum(min(end, last) - start for start, end in spans) / (SLOTS * (last - first))


def slots():
    for sweeper in ("ddp_optuna", "optuna"):
        _, results = timed([sys.executable, *sleeping_search(sweeper, 40)])
        busy = busy_share(results)
        print(f"{len(results)} trials on {SLOTS} slots, {sweeper}: {busy:.1%} busy until the last one starts")


def cells():
    """Each cell has a final round, and the trials of one take up to three times as long as those of another."""
    options = ["+method=a,b,c", "+slowness=0.5,1,1.5", "hydra.sweeper.for_each=[method,slowness]", "+seed=0"]
    options += ["hydra.sweeper.finalists=1", "+hydra.sweeper.final_params={seed:'1,2'}"]
    _, results = timed([sys.executable, *sleeping_search("ddp_optuna", 6), *options])
    print(f"{len(results)} jobs of 9 cells on {SLOTS} slots: {busy_share(results):.1%} busy until the last one starts")


def repeats():
    _, results = timed(
        [sys.executable, *sleeping_search("ddp_optuna", 40), "+seed=0,1,2", "hydra.launcher.mean_over=seed"]
    )
    print(
        f"{len(results)} jobs of 40 trials on {SLOTS} slots: {busy_share(results):.1%} busy until the last one starts"
    )


def long_resume():
    trials = 2000
    with tempfile.TemporaryDirectory() as sweep_dir:
        command = [
            sys.executable,
            HERE / "probes/quick_trial.py",
            "-m",
            "hydra/launcher=ddp",
            "hydra/sweeper=ddp_optuna",
        ]
        command += ["+x=interval(0,1)", "+depth=range(1,9)", "+act=relu,gelu", f"hydra.sweep.dir={sweep_dir}", AT_ONCE]
        command += [
            "hydra.sweeper.metric=loss",
            "hydra.sweeper.pruner=successive_halving",
            "hydra.launcher.resume=true",
        ]
        timed([*command, f"hydra.sweeper.n_trials={trials}", "hydra.sweeper.sampler=random"])
        waits = []
        for more in range(1, 1 + ROUNDS):
            start = time.time()
            (began,) = timed([*command, f"hydra.sweeper.n_trials={trials + more}"])[1].values()
            waits.append(float(began) - start)
    print(f"Resuming {trials} trials with TPE: the first new trial begins after {spread(waits)}")


def final_round():
    """Whether the winner's interval holds for seeds that neither the search nor its final round has seen."""
    train, inside = [sys.executable, HERE.parent / "examples/digits/train.py", "-m"], []
    epochs = OmegaConf.load(HERE.parent / "examples/digits/conf/search.yaml").epochs
    for seed in range(int(os.environ.get("SEEDS", 5))):
        with tempfile.TemporaryDirectory() as folder:
            timed([*train, "-cn", "search", AT_ONCE, f"hydra.sweeper.seed={seed}", f"hydra.sweep.dir={folder}/search"])
            found = OmegaConf.load(f"{folder}/search/optimization_results.yaml")
            winner = [f"{key}={value}" for key, value in found.best_params.items()]
            timed(
                [*train, AT_ONCE, *winner, f"epochs={epochs}", "seed=range(200,208)", f"hydra.sweep.dir={folder}/again"]
            )
            again = mean(row["value"] for row in load_results(f"{folder}/again"))
        low, high = found.interval
        inside.append(low <= again <= high)
        print(f"Seed {seed}: {found.best_value:.4f} ({low:.4f} to {high:.4f}); on 8 more seeds {again:.4f}", flush=True)
    print(f"The mean of 8 more seeds is inside the interval in {sum(inside)} of {len(inside)} searches")


def search():
    """What a smaller `make demo-search` saves on real training, in epochs, which no load on the machine changes."""
    train = [sys.executable, HERE.parent / "examples/digits/train.py", "-m", "-cn", "search"]
    train += ["hydra.sweeper.finalists=0", "hydra.sweeper.n_jobs=1", "hydra.launcher.nproc_per_node=1"]
    train += ["epochs=10", "hydra.sweeper.n_trials=30"]
    choices, ours, theirs = {"ours": [], "tpe": ["hydra.sweeper.sampler=tpe", "hydra.sweeper.pruner=none"]}, [], []
    for seed in range(int(os.environ.get("SEEDS", 5))):
        for name, words in choices.items():
            with started([*train, *words, f"hydra.sweeper.seed={seed}", "hydra.sweep.dir=sweep"]) as (process, folder):
                process.wait()
                records = read_sweep(folder / "sweep")
            scores = list(itertools.accumulate((each.value or 0 for each in records), max))
            trainings = sum(each.step + 1 for each in records) / max(each.step + 1 for each in records)
            ours.append((trainings, scores[-1])) if name == "ours" else theirs.append(scores)
            print(
                f"Seed {seed}, {name}: {scores[-1]:.4f} for {trainings:.1f} trainings, from {scores[0]:.4f}", flush=True
            )
    used, reached = map(mean, zip(*ours, strict=True))
    curve = list(map(mean, zip(*theirs, strict=True)))
    needed = next((count for count, score in enumerate(curve, 1) if score >= reached), None)
    print(f"Ours: a mean of {reached:.4f} for {used:.1f} trainings. TPE has {curve[round(used) - 1]:.4f} by then,")
    print(f"{curve[-1]:.4f} after {len(curve)}, and matches ours after {needed or 'more than that'}")


def ray():
    """On the two-node cluster of the tests, which needs root."""
    if os.getuid():
        print("The Ray benchmark needs root, and is left out.")
        return
    script = HERE.parent / "tests/clusters/scripts/ray.sh"
    with tempfile.TemporaryDirectory(prefix="bench", dir="/tmp") as state:
        variables = {"CLUSTER_DIR": f"{state}/c"}
        subprocess.run([script, "up"], env=ENVIRONMENT | variables, check=True)
        try:
            passed_on = "hydra.launcher.runtime_env={env_vars:{RESULTS:${oc.env:RESULTS}}}"
            commands = {}
            for jobs in (16, 128):
                commands["ddp_ray", jobs] = [
                    script,
                    "exec",
                    *sweep(APP, "ddp_ray", jobs, TWO_RANKS, AT_ONCE, passed_on),
                ]
                commands["ddp", jobs] = sweep(APP, "ddp", jobs, TWO_RANKS, AT_ONCE)
            seconds = alternate(commands, **variables)
            tune = [script, "exec", sys.executable, HERE / "contenders/ray_tune.py", 16, CORES]
            pair = alternate({"ours": commands["ddp_ray", 16], "tune": tune}, rounds=1, **variables)
        finally:
            subprocess.run([script, "down"], env=ENVIRONMENT | variables, check=True)
    ours, theirs = seconds["ddp_ray", 16] + pair["ours"], pair["tune"]
    print(f"16 jobs on Ray: {spread(ours)}; Ray Tune {spread(theirs)}, {median(theirs) / median(ours):.1f} times that")
    on_ray, local = (further_ms(seconds, name, 16, 128) for name in ("ddp_ray", "ddp"))
    print(f"Each further job: {on_ray:.0f} ms on Ray, {on_ray / local:.2f} times the {local:.0f} ms on one machine")


WORKLOADS = {
    workload.__name__: workload
    for workload in (tiny, lightning, one_job, slots, cells, repeats, long_resume, final_round, search, ray)
}
