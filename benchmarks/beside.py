"""This checkout beside another commit, in one run. Arguments: the commit, then names that choose workloads."""

import compileall
import importlib.metadata
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from statistics import median

from measure import HERE, ROUNDS, sweep, timed
from workloads import APP, AT_ONCE, TWO_RANKS, busy_share, sleeping_search

# The names are those of compare.py, so that ONLY chooses the same work with and without BASE.
JOBS = {"run": 64, "ddp": 64, "lightning": 32, "slots": 40}


def python_for(checkout, folder):
    """A Python that imports the launcher from that checkout, and all other packages from this environment."""
    venv.create(folder, symlinks=True)
    # Python reads no .pth file in a folder that is added in this way, so this environment's own launcher stays out.
    packages = importlib.metadata.distribution("torch").locate_file("")
    next(folder.glob("lib/*/site-packages")).joinpath("checkout.pth").write_text(f"{checkout}\n{packages}\n")
    for package in ("ddp_launcher", "hydra_plugins"):
        compileall.compile_dir(checkout / package, quiet=1)
    return folder / "bin/python"


def measure(workload, python):
    """The workload's figure, and the results of its jobs, which both checkouts must agree on."""
    jobs = JOBS[workload]
    if workload == "slots":
        _, spans = timed([python, *sleeping_search("ddp_optuna", jobs)])
        return 100 * busy_share(spans), dict.fromkeys(spans)
    if workload == "ddp":
        return timed([python, *sweep(APP, "ddp", jobs, TWO_RANKS, AT_ONCE)[1:]])
    run = [python, "-m", "ddp_launcher", "run", "--nproc-per-node=2", APP, f"+index=range({jobs})", AT_ONCE]
    return timed(run, JOB="lightning_job" if workload == "lightning" else "job")


def compare(workload, pythons):
    """A row of the table."""
    figures, reference = {name: [] for name in pythons}, None
    unit = "% busy" if workload == "slots" else " s"
    for number in range(ROUNDS):
        # The two take turns to go first, so that a machine that slows down favours neither.
        for name in reversed(pythons) if number % 2 else pythons:
            figure, results = measure(workload, pythons[name])
            reference = reference or results
            if len(results) != JOBS[workload] or results != reference:
                raise SystemExit(f"{workload} gave other results with {name}")
            figures[name].append(figure)
            print(f"{workload}, {name}: {figure:.1f}{unit}", flush=True)
    base, ours = figures.values()
    cells = [f"{median(runs):.1f}{unit} ({min(runs):.1f} to {max(runs):.1f})" for runs in (base, ours)]
    return f"| {workload} | {JOBS[workload]} | {' | '.join(cells)} | {median(ours) / median(base):.2f} |"


def main(commit, *workloads):
    if unknown := set(workloads) - JOBS.keys():
        raise SystemExit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(JOBS)}.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if subprocess.run(
            ["git", "archive", "--prefix=base/", "-o", folder / "base.tar", commit], cwd=HERE.parent
        ).returncode:
            raise SystemExit(f"BASE={commit} is no commit of this repository.")
        subprocess.run(["tar", "xf", "base.tar"], cwd=folder, check=True)
        # Each checkout needs its own entry points: Lightning loads them, and this environment has today's.
        subprocess.run([sys.executable, "setup.py", "-q", "egg_info"], cwd=folder / "base", check=True)
        pythons = {
            commit: python_for(folder / "base", folder / "base-env"),
            "this checkout": python_for(HERE.parent, folder / "our-env"),
        }
        rows = [compare(workload, pythons) for workload in workloads or JOBS]
    print(
        f"\n| Work | Jobs | {commit} | This checkout | This checkout / {commit} |\n|---|---|---|---|---|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
