"""Running a command in a folder of its own, and saying what it took."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent.resolve()
CORES = len(os.sched_getaffinity(0))
ROUNDS = int(os.environ.get("ROUNDS", 3))
# The same for every contender: one thread for each rank, no GPU, gloo on loopback, cached bytecode.
ENVIRONMENT = {
    **{name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(HERE / "contenders"),
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
}
# Now and then a gloo thread aborts a finished rank in Python's teardown. Then its results count, and not its exit code.
_UNLESS_ABORTED = 'output=$("$@" 2>&1) || case $output in *SIGABRT*) ;; *) printf %s "$output"; exit 1;; esac'
_OPTIONS = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
TORCHRUN = ["sh", "-c", _UNLESS_ABORTED, "sh", "torchrun", *_OPTIONS]


def sweep(script, launcher, jobs, *overrides):
    return [sys.executable, HERE / script, "-m", f"hydra/launcher={launcher}", f"+index=range({jobs})", *overrides]


def run_sweep(script, jobs, *overrides):
    return ["hydra-ddp", "run", "--nproc-per-node=2", HERE / script, f"+index=range({jobs})", *overrides]


@contextlib.contextmanager
def started(command, code=0, **variables):
    """Gives the process and its folder, and checks its exit code at the end."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as output:
        folder = Path(name)
        (folder / "results").mkdir()
        env = {**ENVIRONMENT, "RESULTS": str(folder / "results"), **variables}
        with subprocess.Popen(list(map(str, command)), cwd=folder, env=env, stdout=output, stderr=output) as process:
            try:
                yield process, folder
            except BaseException:
                process.terminate()
                raise
        if process.returncode != code:
            output.seek(0)
            raise SystemExit(f"{command} failed:\n{output.read()[-3000:].decode(errors='replace')}")


def results_in(folder):
    return {path.name: path.read_text() for path in (folder / "results").iterdir()}


def timed(command, **variables):
    """Seconds for the whole command, and its results."""
    start = time.perf_counter()
    with started(command, **variables) as (process, folder):
        process.wait()
        return time.perf_counter() - start, results_in(folder)


def alternate(commands, rounds=ROUNDS, **variables):
    """Each command's seconds, by its name. Those that run equally many jobs must give equal results."""
    seconds, reference = {name: [] for name in commands}, {}
    for name, command in list(commands.items()) * rounds:
        took, results = timed(command, **variables)
        if not results or results != reference.setdefault(len(results), results):
            raise SystemExit(f"{name} gave other results")
        seconds[name].append(took)
    return seconds


def spread(seconds):
    runs = f"{min(seconds):.1f} to {max(seconds):.1f}" if len(seconds) > 1 else "one run"
    return f"{statistics.median(seconds):.1f} s ({runs})"
