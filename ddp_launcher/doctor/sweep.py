"""Running the doctor's script in a folder of its own, and reading what has happened."""

import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddp_launcher.lifecycle import JobStatus
from ddp_launcher.store.record import JobRecord
from ddp_launcher.store.records import read_stored
from ddp_launcher.system.extras import Extra

_MOST_S = 300  # a first import from a network disk can take minutes
_GRACE_S = 5
_ALONE = (
    "hydra.launcher.standalone=true",
    "hydra.launcher.stall_s=1",  # so that the ranks are read in full while rank 0 pauses
    f"hydra.launcher.grace_s={_GRACE_S}",
    "hydra.launcher.timeout_s=90",
    "hydra.sweep.dir=sweep",
)
_SEARCH = (
    "hydra/sweeper=ddp_optuna",
    "hydra.sweeper.metric=loss",
    "hydra.sweeper.objective=last",
    "hydra.sweeper.n_trials=2",
    "hydra.sweeper.n_jobs=1",
    "hydra.sweeper.custom_search_space=train.next_job",
    "hydra.sweeper.pruner={_target_:optuna.pruners.ThresholdPruner,upper:100}",
)


@dataclass(frozen=True)
class Findings:
    checks: dict[str, str]  # how each job has ended
    extras: dict[str, str]
    trouble: str | None  # what to read if a job has not ended as it should


def run_sweep(folder: Path, devices: Sequence[str]) -> Findings:
    can_prune = importlib.util.find_spec("optuna") is not None
    overrides = [*_ALONE, *(_SEARCH if can_prune else ["+job=0"])]
    if len(devices) == 1:  # both ranks share it
        overrides.append(f"+hydra.job.env_set.CUDA_VISIBLE_DEVICES='{devices[0]}'")
    code, output = _run(folder, overrides)
    records = read_stored(folder / "sweep").records
    facts: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError):
        facts = json.loads((folder / "sweep/0/facts.json").read_text())
    checks = {
        "DDP on two ranks": _verdict(records[:1], JobStatus.DONE) + _describe_setup(facts, devices),
        "pruning": _verdict(records[1:], JobStatus.PRUNED) if can_prune else "not tried: pip install optuna",
    }
    is_well = code == 0 and [record.status for record in records] == [JobStatus.DONE, JobStatus.PRUNED][: 1 + can_prune]
    first_report = min(folder.glob("sweep/*/failure.txt"), default=None)
    trouble = first_report.read_text(errors="replace") if first_report else "\n".join(output.splitlines()[-40:])
    extras = {extra.value: _state_of(extra, output, records, facts) for extra in Extra}
    return Findings(checks, extras, None if is_well else trouble)


def _run(folder: Path, overrides: list[str]) -> tuple[int | None, str]:
    """The launcher's exit code, or None if it had to be stopped, and all that it has printed."""
    shutil.copyfile(Path(__file__).with_name("train.py"), folder / "train.py")
    environ = {name: text for name, text in os.environ.items() if not name.startswith("PET_")}
    environ |= dict.fromkeys(("TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"), str(folder))
    paths = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
    environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths))  # the sweep has another working directory
    command = [sys.executable, "-m", "ddp_launcher", "run", "--nproc-per-node=2", "train.py", *overrides]
    with (folder / "output.txt").open("wb") as output:
        launcher = subprocess.Popen(
            command, cwd=folder, env=environ, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
    try:
        code = launcher.wait(_MOST_S)
    except subprocess.TimeoutExpired:
        code = None
    finally:  # also at Ctrl-C, since the folder can go only when nothing writes to it any more
        launcher.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            launcher.wait(3 * _GRACE_S)
        launcher.kill()
        launcher.wait()
    stopped = f"The sweep was stopped after {_MOST_S} s.\n" * (code is None)
    return code, (folder / "output.txt").read_text(errors="replace") + stopped


def _verdict(records: list[JobRecord], expected: JobStatus) -> str:
    if not (records and records[0].attempts):
        return "FAILED: the job has not started"
    return "ok" if records[0].status is expected else f"FAILED, with the status {records[0].status}"


def _describe_setup(facts: dict[str, Any], devices: Sequence[str]) -> str:
    if not facts:
        return ""
    where = "the CPU" if facts["device"] == "cpu" else "two cards" if len(devices) > 1 else "one card"
    why = f", since torch cannot use the cards: {facts['no_gpu']}" if facts["no_gpu"] else ""
    return f", over {facts['backend']} on {where}{why}"


def _state_of(extra: Extra, output: str, records: list[JobRecord], facts: dict[str, Any]) -> str:
    if line := re.search(f"{re.escape(extra.heading)}(.*)", output):
        return f"off: {line[1]}"
    if not records or records[0].status is not JobStatus.DONE:
        return "unknown, since the job has not run to its end"
    if extra is Extra.GPU_FIGURES and not records[0].peak_gpu_memory_mb:
        return "off: " + ("no job ran on a GPU" if facts["device"] == "cpu" else "the driver lists no memory for ranks")
    if extra is Extra.HANG_WATCH and not facts["recorder"]:
        return "on, but it proves no deadlock: this torch has no flight recorder for gloo"
    return "on"
