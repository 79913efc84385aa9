"""A sample of the schedules that `make simulate` runs. tests/simulation/checks.py has what each of them must keep."""

import pytest

from simulation.rank import ODD_ENDS
from simulation.schedule import run_schedule
from simulation.troubles import TROUBLES

SCHEDULES = 1500
OUTCOMES = (
    *("done", "failed", "interrupted", "cancelled", "timed out", "stranded", "deadlock proven", "ended for a stall"),
    *("failed without a start", "interrupted without a start", "cancelled without a start", "waiting without a start"),
    *("pruned by the pruner", "pruned by its code", "interrupted by a signal to a rank"),
    *("restarted", "retried after a node's loss", "fenced", "kept by a resume", "continued by a resume"),
    *("slot offered", "device shared", "waits for another sweep", "turn passed to the next node"),
    *("held", "set aside", "waits for a grant", "grant given back", "resized below the running jobs"),
    *("its port cannot be used", "its supervisor was killed", "lost Ended", "lost Exited", "lost Returned"),
)


def test_the_checks_hold_and_the_sample_reaches_each_kind_of_trouble():
    seen = set()
    for seed in range(SCHEDULES):
        try:
            seen |= run_schedule(seed)
        except Exception as error:
            pytest.fail(f"{error!r}. To replay it: PYTHONPATH=tests python -m simulation --replay {seed}")
    assert {*TROUBLES, *ODD_ENDS, *OUTCOMES} - seen == set()


def test_a_seed_gives_the_same_schedule_again(capsys):
    def times(seed):
        run_schedule(seed, is_traced=True)
        return [line.split()[0] for line in capsys.readouterr().out.splitlines()]

    assert times(1) == times(1) != times(2)
