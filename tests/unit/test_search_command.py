"""`hydra-ddp search` and `-o` are `hydra-ddp run` with overrides."""

import shlex
import sys

import pytest

from ddp_launcher.cli import main, run, search


@pytest.fixture
def command(monkeypatch):
    """Gives the command that the sweep would record."""

    class Pass:
        def __init__(self, script, options):
            assert script == sys.argv[sys.argv.index("train.py") + 1 :]

        def run(self):
            pass

    def spelt_out(line):
        monkeypatch.setattr(sys, "argv", ["hydra-ddp", *shlex.split(line)])
        monkeypatch.setattr(sys, "orig_argv", ["python", "-m", "ddp_launcher", *shlex.split(line)])
        main.main()
        return sys.orig_argv[3:]

    monkeypatch.setattr(run, "LauncherPass", Pass)
    monkeypatch.setattr(run, "_find_script", lambda name, is_module, words: words)
    return spelt_out


def test_each_option_becomes_an_override(command):
    line = "search --nproc-per-node 2 --maximize val/acc --budget 8h --trials=9 --for-each 'method, dataset'"
    line += " --for-each [fold] -o 'a b=1'"
    line += " --confirm 'seed=range(100,105)' --confirm +epochs=9 --mean-over seed train.py 'lr=interval(0,1)' -cn x"
    assert command(line) == [
        *("run", "--nproc-per-node", "2", "train.py", "lr=interval(0,1)", "hydra/sweeper=ddp_optuna"),
        *("hydra.sweeper.direction=maximize", "hydra.sweeper.metric=val/acc", "hydra.sweeper.n_trials=9"),
        *(
            "hydra.sweeper.budget_s=28800",
            "hydra.sweeper.for_each=[method,dataset,fold]",
            "hydra.launcher.mean_over=[seed]",
        ),
        "++hydra.sweeper.final_params={seed:'range(100,105)',+epochs:'9'}",
        *("hydra.sweeper.finalists=3", "hydra.sweeper.sampler=prior", "hydra.sweep.dir='a b=1'", "-cn", "x"),
    ]


def test_an_override_may_repeat_an_option_or_replace_a_default(command):
    typed = ["hydra.sweeper.budget_s=60.0", "hydra.sweeper.sampler=tpe", "hydra.sweeper.for_each=a"]
    words = command(f"search --minimize value --budget 1min --for-each a train.py {' '.join(typed)}")
    assert words[2:] == [
        *typed,
        "hydra/sweeper=ddp_optuna",
        "hydra.sweeper.direction=minimize",
        "hydra.sweeper.metric=null",
    ]
    assert command("run -o 2024 train.py") == ["run", "train.py", "hydra.sweep.dir='2024'"]


@pytest.mark.parametrize(
    "line, message",
    [
        ("search train.py --minimize loss", "needs --minimize METRIC or --maximize METRIC, before train.py"),
        (
            "search --minimize a train.py hydra.sweeper.direction=maximize",
            "--minimize a means hydra.sweeper.direction=",
        ),
        ("search --minimize a --trials 5 train.py ++hydra.sweeper.n_trials=6", "--trials 5 means"),
        ("search --minimize a --prune train.py hydra.sweeper.pruner=none", "--prune means"),
        ("search --minimize a --nproc-per-node 2 train.py hydra.launcher.nproc_per_node=4", "--nproc-per-node 2 means"),
        ("search --minimize a train.py hydra/sweeper=optuna", "hydra-ddp search means hydra/sweeper=ddp_optuna"),
        ("search --minimize a --minimize b train.py", "--minimize takes one metric"),
        ("search --minimize a --trials many train.py", "--trials"),
        ("search --minimize a --confirm seed train.py", "--confirm seed is not valid"),
        ("run -o a train.py hydra.sweep.dir=b", "-o a means hydra.sweep.dir=a"),
        *(
            (f"search --minimize a --budget {each} train.py", "with its unit")
            for each in ("8", "1:30", "1h30", "2mo", "0h")
        ),
    ],
)
def test_refusals(command, line, message):
    with pytest.raises(SystemExit, match=message):
        command(line)


@pytest.mark.parametrize("text", ["90m", "90min", "1.5h", "1h30m", "1h 30min", " 1.5 Hours", "5400s", "1:30:00"])
def test_durations(text):
    assert search.seconds_in(text) == 5400
