"""What the launcher itself costs. Names as arguments choose the measurements."""

import contextlib
import itertools
import json
import subprocess
import sys
import time
from statistics import mean, median

import psutil

from measure import ENVIRONMENT, HERE, ROUNDS, TORCHRUN, results_in, spread, started, sweep, timed

MB = 1e6
TRAINING_S = 22  # long enough for the launcher to look at each rank several times


def wait_until(process, condition):
    while not condition():
        if process.poll() is not None:
            raise SystemExit("The command ended early")
        time.sleep(0.05)


def empty_sweep(jobs):
    start, samples = time.perf_counter(), []
    with started(sweep("contenders/empty.py", "ddp", jobs)) as (process, _):
        launcher = psutil.Process(process.pid)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                samples.append((launcher.memory_info().rss, launcher.num_fds(), launcher.num_threads()))
            time.sleep(0.05)
    memory, descriptors, threads = map(max, zip(*samples, strict=True))
    print(
        f"{jobs} empty jobs: {(time.perf_counter() - start) / jobs * 1000:.1f} ms each; at most "
        f"{descriptors} descriptors, {threads} threads, {memory / MB:.0f} MB"
    )
    return memory


def growth():
    small, large = empty_sweep(200), empty_sweep(2000)
    print(f"Memory for each further job: {(large - small) / 1800 / 1000:.1f} KB")


def ten_thousand():
    empty_sweep(10_000)


def first_job():
    seconds = {16: [], 5000: []}
    for jobs in list(seconds) * 3:
        start = time.perf_counter()
        with contextlib.suppress(SystemExit), started(sweep("contenders/empty.py", "ddp", jobs)) as (process, folder):
            wait_until(process, lambda folder=folder: any((folder / "results").iterdir()))
            seconds[jobs].append(time.perf_counter() - start)
            process.terminate()
    print(f"The first job of 16 ends after {spread(seconds[16])}, and of 5,000 after {spread(seconds[5000])}")


def memory():
    totals = {}
    for method in ("warm", "spawn"):
        options = [f"hydra.launcher.start_method={method}", "hydra.launcher.nproc_per_node=8"]
        options += ["+seconds=0", "+hold=true"]
        with started(sweep("probes/train_and_hold.py", "ddp", 1, *options)) as (process, folder):
            wait_until(process, lambda folder=folder: len(results_in(folder)) == 9)
            totals[method] = sum(p.memory_full_info().pss for p in psutil.Process(process.pid).children(recursive=True))
            (folder / "results/go").touch()
    warm, cold = totals.values()
    print(f"PSS of 8 ranks with their helpers: warm {warm / MB:.0f} MB, cold {cold / MB:.0f} MB, {warm / cold:.2f}")


def train_under_ddp(*overrides):
    """Rank 0's step times, and the share of a core that the launcher, fork server and supervisor took meanwhile."""
    options = ["hydra.launcher.nproc_per_node=2", f"+seconds={TRAINING_S}", "+hold=true", *overrides]
    with started(sweep("probes/train_and_hold.py", "ddp", 1, *options)) as (process, folder):
        wait_until(process, (folder / "results/started").exists)
        launcher = psutil.Process(process.pid)
        helpers = [launcher, *(each for each in launcher.children(recursive=True) if each.name().startswith("ddp-"))]
        for helper in helpers:
            helper.cpu_percent()
        time.sleep(TRAINING_S)  # polling would take time from the ranks, and only under this contender
        percent = sum(helper.cpu_percent() for helper in helpers)
        (folder / "results/go").touch()
        process.wait()
        return json.loads(results_in(folder)["rank0"]), percent


def train_under_torchrun(*overrides):
    options = [f"+seconds={TRAINING_S}", "+hold=false", *overrides]
    _, results = timed([*TORCHRUN, HERE / "probes/train_and_hold.py", *options])
    return json.loads(results["rank0"])


def steps(*overrides):
    """Only the mean includes the few steps that a look at the ranks, or a sample of their memory, has delayed."""
    runs, percents = {"ddp": [], "torchrun": []}, []
    for _ in range(ROUNDS):
        times, percent = train_under_ddp(*overrides)
        runs["ddp"].append(times)
        percents.append(percent)
        runs["torchrun"].append(train_under_torchrun(*overrides))
    for title, summarize in (("mean", mean), ("median", median), ("longest", max)):
        figures = {name: [summarize(times) * 1000 for times in runs[name]] for name in runs}
        cells = [f"{name} {median(ms):.2f} ms ({min(ms):.2f} to {max(ms):.2f})" for name, ms in figures.items()]
        print(f"The {title} step: {', '.join(cells)}, {median(figures['ddp']) / median(figures['torchrun']):.3f}")
    print(f"The launcher, fork server and supervisor meanwhile: at most {max(percents):.1f}% of a core")


def scalars():
    """As `steps`, with ten scalars for TensorBoard in each step."""
    steps("+scalars=10")


def neighbours():
    for load in ("nothing", "prints", "returns"):
        _, results = timed(sweep("probes/neighbour.py", "ddp", 60, "hydra.launcher.n_jobs=2", f"+load={load}"))
        starts = sorted(map(float, results.values()))
        longest = max(later - earlier for earlier, later in itertools.pairwise(starts))
        print(f"Job 0 {load}: the longest wait between two other jobs' starts is {longest * 1000:.0f} ms")


def cluster():
    jobs = 64
    for nodes, span in itertools.product((4, 16), ("1", "all")):
        command = sweep("probes/traffic.py", "ddp", jobs, f"hydra.launcher.nodes_per_job={span}")
        with contextlib.ExitStack() as launchers:
            variables = {"PET_NNODES": str(nodes), "DDP_LAUNCHER_KEY": "benchmark"}
            runs = [launchers.enter_context(started(command, PET_NODE_RANK=str(n), **variables)) for n in range(nodes)]
            runs[0][0].wait()
            counts = json.loads(results_in(runs[0][1])["leader"])
        print(
            f"{nodes} launchers, nodes_per_job={span}: for each job {counts['messages'] / jobs:.1f} messages, "
            f"{counts['bytes'] / jobs / 1000:.1f} KB, {counts['cpu_s'] / jobs * 1000:.1f} ms of the leader's CPU"
        )


def discovery():
    code = (
        "from hydra.core.plugins import Plugins; times = Plugins.instance().get_stats().modules_import_time; "
        "print(sum(seconds for name, seconds in times.items() if 'ddp_launcher' in name))"
    )
    times = [float(subprocess.check_output([sys.executable, "-c", code], env=ENVIRONMENT)) for _ in range(9)]
    print(f"Hydra's discovery spends {median(times) * 1000:.1f} ms in this plugin")


if __name__ == "__main__":
    usual = [growth, first_job, memory, steps, scalars, neighbours, cluster, discovery]
    by_name = {measurement.__name__: measurement for measurement in [*usual, ten_thousand]}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(by_name)}.")
    for measurement in [by_name[name] for name in sys.argv[1:]] or usual:
        measurement()
        sys.stdout.flush()
