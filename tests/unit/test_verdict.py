"""Whether a lead is real, and the sentence that says so."""

import math
import random

import pytest
from scipy import stats

from ddp_launcher.results.verdict import Sample, compare, interval, verdict


def samples(**values):
    return [Sample(name, each if isinstance(each, dict) else dict(enumerate(each))) for name, each in values.items()]


def sentence(**values):
    return verdict(samples(**values), "loss", "minimize", "these")


def test_the_interval_of_a_mean_widens_with_the_number_of_configs():
    assert interval([1, 2, 3]) == pytest.approx((2 - 2.48414, 2 + 2.48414), abs=1e-5)
    assert interval([1, 2, 3], among=5) == pytest.approx((2 - 5.73011, 2 + 5.73011), abs=1e-5)
    assert interval([1]) is interval([1, math.inf]) is interval([0.40625] * 3) is None


def test_matching_seeds_are_paired_whatever_their_order_and_others_get_welchs_test():
    ours, theirs = [1.0, 5.1, 9.0], [1.5, 5.5, 9.6]
    paired = compare(samples(a=ours, b={2: 9.6, 0: 1.5, 1: 5.5}), "minimize")
    assert paired.bounds == pytest.approx(stats.ttest_rel(theirs, ours).confidence_interval()) and not paired.tied
    unpaired = compare(samples(a=ours, b=dict(enumerate(theirs, 1))), "minimize")
    assert unpaired.bounds == pytest.approx(stats.ttest_ind(theirs, ours, equal_var=False).confidence_interval())
    assert [each.name for each in unpaired.tied] == ["b"]


def test_a_lead_over_all_needs_no_correction_but_calling_only_some_behind_does():
    close = {"a": [1.0, 5.1, 9.0], "b": [1.5, 5.5, 9.6]}
    assert sentence(**close) == (
        "Among these, a has the lowest mean loss, 5.03333, and leads b by 0.5 (95% interval 0.252 to 0.748): "
        "the lead is real."
    )
    as_close = {f"c{n}": close["b"] for n in range(8)}
    assert sentence(**close, **as_close).endswith("(95% interval 0.252 to 0.748): the lead is real.")
    level = {"d": [1.1, 5.0, 9.1]}  # b's two-sided p is 0.013, which passes with 7 rivals and not with 10
    assert sentence(**close, **level, **dict(list(as_close.items())[:5])).endswith("it is tied with d.")
    assert sentence(**close, **level, **as_close).endswith("it is tied with d; b; c0; c1; c2 and 5 more.")


@pytest.mark.parametrize(
    "rival, is_behind",
    [
        ([30, 850_000, 900, 12, 4000], True),
        ([0.2, 850_000, 0.21, 0.19, 0.2], True),
        ([5, 30, 200, 12, 60], True),
        ([0.2, 2.3, 0.21, 0.19, 0.2], False),
        ([-30, 850_000, 900, 12, 4000], False),  # a result that can be negative may be far below its mean too
    ],
)
def test_a_diverged_config_is_behind_despite_its_spread(rival, is_behind):
    leader = [0.2, 0.21, 0.19, 0.2, 0.22]
    assert sentence(a=leader, b=rival).endswith("the lead is real.") == is_behind
    mirrored = samples(a=[-each for each in leader], b=[-each for each in rival])
    assert bool(compare(mirrored, "maximize").tied) != is_behind


@pytest.mark.parametrize(
    "values, ending",
    [
        ({}, "from all its repeats, so none leads."),
        ({"a": [1]}, "nothing to compare; with one run, noise was not measured."),
        ({"a": [2], "b": [1]}, "leads a by 1, but with one run a config, noise was not measured."),
        ({"a": [1, 1], "b": [2, 2]}, "identical results, so noise was not measured."),
        ({"a": [1, 2, 3], "b": [1, 2, 3]}, "is level with b (95% interval 0 to 0): on these runs, it is tied with b."),
        ({"a": [1, 2], "b": [2, 3]}, "(95% interval -2.04 to 4.04): on these runs, it is tied with b."),
        ({"a": [1, 2, 3], "b": [2, 3, 4]}, "(95% interval 1 to 1): the lead is real."),
        ({"a": [1, 2, 3], "b": [9]}, "(the noise in this lead was not measured): on these runs, it is tied with b."),
        ({"a": [1, 2, 3], "b": [11, 12, 13.1], "c": [math.inf, 1, 2]}, "the lead is real."),
        ({"a": [1, 2, 3], "b": [11, 12, 13.1], "c": [-100, 0, 200]}, "it is tied with c."),
    ],
)
def test_odd_tables_get_a_true_sentence(values, ending):
    assert sentence(**values).endswith(ending)


@pytest.mark.parametrize("configs, seeds", [(2, 2), (6, 5)])
def test_equal_configs_seldom_get_a_real_lead_and_a_clear_lead_mostly_does(configs, seeds):
    """A sample of benchmarks/verdict.py."""
    draw = random.Random(0).gauss

    def is_real(ahead):
        table = {f"c{n}": [draw(ahead * (n == 0), 1) for _ in range(seeds)] for n in range(configs)}
        return not compare(samples(**table), "maximize").tied

    assert sum(is_real(0) for _ in range(60)) <= (7 if configs == 2 else 1)  # 3 are expected of two configs
    assert sum(is_real(50) for _ in range(10)) >= 9
