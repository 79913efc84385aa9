"""Each script's two ranks observe the same under torchrun and under `hydra-ddp run`, warm and cold."""

import json
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
BIN = Path(sys.executable).parent
OPTIONS = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


@dataclass(frozen=True)
class Case:
    words: str
    succeeds: bool = True
    env: dict[str, str] = field(default_factory=dict)


FULL_ERROR = {"HYDRA_FULL_ERROR": "1"}
CASES = {
    "rank_variables": Case("rank_variables.py lr=0.5"),
    "group_under_guard": Case("group_under_guard.py"),
    "collective_after_main": Case("collective_after_main.py"),
    "seeds_in_wrapper": Case("seeds_in_wrapper.py"),
    "decorators": Case("decorators.py lr=0.5"),
    "own_argparse": Case("own_argparse.py images --nnodes 4 --seed 3 lr=0.5"),
    "module": Case("-m lab.tools.train lr=0.5"),
    "package": Case("-m lab +lr=0.5"),
    "path_inserts": Case("path_inserts.py"),
    "variables_around_imports": Case("variables_around_imports.py"),
    "registered_under_guard": Case("registered_under_guard.py lr=0.5"),
    "rank_resolver": Case("rank_resolver.py +a=${local_rank:} +b=${rank_at_import:} +c=${oc.env:RANK}"),
    "computed_from_rank": Case("rank_resolver.py +offset=${plus_rank:100}"),
    "cached_rank_resolver": Case("rank_resolver.py +size=${cached_size:}"),
    "chdir": Case("working_directory.py hydra.job.chdir=true hydra.run.dir=runs/${lr}"),
    "run_dir": Case("working_directory.py hydra.run.dir=runs/first"),
    "two_entries": Case("two_entries.py lr=0.5"),
    "exit_0": Case("exits.py +code=0"),
    "exit_3_on_rank_0": Case("exits.py +code=3 +rank=0", succeeds=False),
    "exit_3_on_rank_1": Case("exits.py +code=3 +rank=1", succeeds=False),
    "fails_after_main": Case("fails_after_main.py", succeeds=False),
    "raises_on_rank_0": Case("raises.py +rank=0", succeeds=False),
    "raises_on_rank_1": Case("raises.py +rank=1", succeeds=False),
    "full_error_on_rank_0": Case("raises.py +rank=0", succeeds=False, env=FULL_ERROR),
    "full_error_on_rank_1": Case("raises.py +rank=1", succeeds=False, env=FULL_ERROR),
    "signal_handlers": Case("signal_handlers.py"),
    "late_threads": Case("late_threads.py"),
    "ddp_training": Case("ddp_training.py"),
    "spawned_workers": Case("spawned_workers.py"),
    "store_after_rank_0": Case("store_after_rank_0.py"),
    "light_library": Case("light_library.py"),
}


@dataclass(frozen=True)
class Outcome:
    succeeded: bool
    observed: list[list[dict]]  # by rank
    warm_ranks: int
    output: str


def run(app, case, name, program, *overrides):
    folder, observations = app.folder.resolve() / name, app.folder / f"{name}-observations"
    shutil.copytree(SCRIPTS, folder, ignore=shutil.ignore_patterns("__pycache__"))
    observations.mkdir()
    env = {"OBSERVATIONS": str(observations), "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(folder / "site-packages")}
    command = [*program, *OPTIONS, *shlex.split(case.words), *overrides]
    ended = app.spawn(command, {**env, **case.env}, cwd=folder).wait(code=None)

    def observed_by(rank):
        path = observations / f"rank-{rank}.jsonl"
        text = path.read_text().replace(str(folder), "HERE") if path.exists() else ""
        for override in overrides:  # a script rightly finds it in sys.argv
            text = text.replace(f', "{override}"', "")
        return list(map(json.loads, text.splitlines()))

    warm_ranks = len(list(observations.glob("warm-*")))
    return Outcome(ended.process.returncode == 0, [observed_by(0), observed_by(1)], warm_ranks, ended.output)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_ranks_observe_what_they_do_under_torchrun(app, case):
    expected = run(app, case, "torchrun", [BIN / "torchrun"])
    assert expected.succeeded == case.succeeds and all(expected.observed), expected.output

    warm = run(app, case, "warm", [BIN / "hydra-ddp", "run"])
    cold = run(app, case, "spawn", [BIN / "hydra-ddp", "run"], "hydra.launcher.start_method=spawn")
    for actual in (cold, warm):
        assert actual.observed == expected.observed, actual.output
        assert actual.succeeded == expected.succeeded, actual.output
    assert (warm.warm_ranks, cold.warm_ranks) == (2, 0), warm.output
    assert "Starting cold" not in warm.output


def test_every_script_has_a_case():
    used = {case.words.split()[0] for case in CASES.values()}
    assert {path.name for path in SCRIPTS.glob("*.py")} - used == {"observe.py"}
