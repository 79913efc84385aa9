"""Which of the launcher's seeds and settings a rank takes. test_plugin.py in tests/core has torch's."""

import random
import sys
import types

import numpy as np
import pytest

from ddp_launcher.compat.process_settings import SETTINGS
from ddp_launcher.errors import JobError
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
        exec(guard, new_process(top, 0))
        values = process_state.capture()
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
        (HELPER, "prepare()"),
        (HELPER + "prepare()", "pass"),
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


@pytest.mark.parametrize(
    "top, guard, name",
    [
        ("random.seed(RANK)", "if False: random.seed(7)", "random.seed"),
        ("random.seed(RANK)", "random.seed(0)", "random.seed"),  # it leaves the same state in the launcher
        ("np.random.seed(RANK)", "np.random.seed(7)", "numpy.random.seed"),
        ("np.random.seed(7)", "np.random.rand()", "numpy.random.seed"),
    ],
)
def test_a_rank_whose_top_level_leaves_another_seed_asks(run, top, guard, name):
    with pytest.raises(JobError, match=f"^{name} is not the same .* hydra.launcher.run_in_ranks=script"):
        run(top, guard)


def test_a_seed_that_only_ranks_make_stays(run):
    _, *ranks = run(f"if RANK: {PER_RANK}", "pass")
    assert ranks[1] == (random.Random(1).random(), np.random.RandomState(1).rand())
