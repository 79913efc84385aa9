"""Which of the launcher's seeds and settings a rank takes. test_plugin.py in tests/core has torch's."""

import marshal
import random
import sys
import types

import numpy as np
import pytest

from ddp_launcher.compat.process_settings import SETTINGS
from ddp_launcher.program import process_state
from ddp_launcher.system import mersenne

pytestmark = pytest.mark.matrix


@pytest.mark.parametrize("seed", [0, 3407, -5, 2**63 + 11, 0.5, "a run's name"])
@pytest.mark.parametrize("draws", [0, 1, 312, 5000])
def test_a_seeded_generator_is_recognised_after_draws(seed, draws):
    generator = random.Random(seed)
    for _ in range(draws):
        generator.random()
    assert mersenne.was_seeded(generator.getstate()[1], 5000)


@pytest.mark.parametrize("draws", [0, 1000])
def test_an_unseeded_generator_is_not(draws):
    generator = random.Random()
    for _ in range(draws):
        generator.random()
    assert not mersenne.was_seeded(generator.getstate()[1], 5000)


@pytest.fixture
def run(monkeypatch):
    """Runs a script's parts in the launcher, then its top level in each rank, and gives each rank's next draws."""
    monkeypatch.setattr(process_state, "SETTINGS", [each for each in SETTINGS if each.module.endswith("random")])
    before = random.getstate(), np.random.get_bit_generator()

    def new_process(top, rank):
        random.seed()
        np.random.set_bit_generator(np.random.MT19937())
        module = types.ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(f"import random, numpy as np\nRANK = {rank}\n{top}", vars(module))
        return vars(module)

    def run(top, guard):
        code = compile(guard, "script.py", "exec")
        exec(code, namespace := new_process(top, 0))
        values = process_state.capture(types.SimpleNamespace(guard_code=marshal.dumps(code)), namespace.get("task"))
        draws = [(random.random(), np.random.rand())]
        for rank in range(2):
            new_process(top, rank)
            process_state.restore(values)
            draws.append((random.random(), np.random.rand()))
        return draws

    yield run
    random.setstate(before[0])
    np.random.set_bit_generator(before[1])


PER_RANK = "random.seed(RANK); np.random.seed(RANK)"
HELPER = "def prepare():\n    import numpy as np\n    random.seed(7); np.random.seed(7)\n"


@pytest.mark.parametrize(
    "top, guard",
    [
        ("", "random.seed(7); np.random.seed(7)"),
        ("", "random.seed(7); np.random.seed([7, 8]); random.shuffle([0] * 50_000); np.random.rand(10**6)"),
        ("", "exec('random.seed(7); np.random.seed(7)')"),
        (PER_RANK, "random.seed(7); np.random.seed(7)"),
        (HELPER + PER_RANK, "prepare()"),
    ],
)
def test_the_guards_seeds_hold_in_every_rank(run, top, guard):
    plain, *ranks = run(top, guard)
    assert ranks == [plain, plain]


@pytest.mark.parametrize(
    "guard", ["pass", "np.random.rand()", "random.seed(None); np.random.seed(None)", "if RANK: prepare()"]
)
def test_unseeded_generators_differ_between_ranks(run, guard):
    assert len({number for draws in run(HELPER, guard) for number in draws}) == 6


def test_seeds_that_the_top_level_makes_for_each_rank_stay(run):
    _, *ranks = run(f"{PER_RANK}\nclass args: seed = 1", "print(args.seed); np.random.seed(7)")
    assert ranks == [(random.Random(rank).random(), np.random.RandomState(7).rand()) for rank in range(2)]


def test_a_guard_that_hands_the_task_to_hydra_has_not_run_the_tasks_seeds(run):
    _, *ranks = run(f"{HELPER}def task(): prepare()\n{PER_RANK}", "print(task)")
    assert ranks == [(random.Random(rank).random(), np.random.RandomState(rank).rand()) for rank in range(2)]
