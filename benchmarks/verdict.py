"""How often the verdict is wrong, and how often it finds a lead, in simulated tables whose true means are known."""

import math
import random
import sys

from ddp_launcher.results.verdict import Sample, compare

TABLES = int(sys.argv[1]) if sys.argv[1:] else 4000
CASES = [  # configs, seeds, and the kind of noise
    (2, 5, "matched"),
    (3, 5, "matched"),
    (5, 5, "matched"),
    (10, 5, "matched"),
    (20, 5, "matched"),
    (5, 2, "matched"),
    (5, 10, "matched"),
    (5, 5, "shared"),
    (5, 5, "unmatched"),
    (2, 5, "unequal"),
    (4, 5, "unequal"),
    (10, 5, "unequal"),
    (4, 5, "unequal, unmatched"),
    (4, 5, "skewed"),
]


def draw_table(draw, gaps, seeds, kind):
    """Losses around 10. Each config is ahead by its gap, in standard deviations of config 0."""
    shared = 0.8 * (kind == "shared")  # the part of the variance that comes with the seed, whatever the config
    luck = [draw.gauss(0, shared**0.5) for _ in range(seeds)]

    def noise(config):
        if kind == "skewed":
            return (draw.lognormvariate(0, 1) - math.exp(0.5)) / math.sqrt(math.e * (math.e - 1))
        return draw.gauss(0, 0.1 ** (config / (len(gaps) - 1)) if "unequal" in kind else (1 - shared) ** 0.5)

    return [
        Sample(
            str(config),
            {
                seed + seeds * config * ("unmatched" in kind): 10 - gap + luck[seed] + noise(config)
                for seed in range(seeds)
            },
        )
        for config, gap in enumerate(gaps)
    ]


def draw_diverged(draw, diverged_seeds):
    """20 configs with a loss around 0.2. On some seeds, that of config 0 is anywhere from 10 to a million."""
    table = [{seed: draw.gauss(0.2, 0.01) for seed in range(5)} for _ in range(20)]
    table[0].update({seed: 10 ** draw.uniform(1, 6) for seed in range(diverged_seeds)})
    return [Sample(str(config), losses) for config, losses in enumerate(table)]


def draw_tuned(draw, methods, search_for_each_seed):
    """Identical methods. A search picks the best of 20 random trials by a validation loss, and a test loss is shown."""

    def search():
        trials = [100 * draw.uniform(0, 1) for _ in range(20)]
        return min(trials, key=lambda loss: draw.gauss(loss, 1))

    def winners():
        return [search() for _ in range(5)] if search_for_each_seed else [search()] * 5

    return [
        Sample(str(method), {seed: draw.gauss(loss, 1) for seed, loss in enumerate(winners())})
        for method in range(methods)
    ]


def comparisons(make_table, *arguments):
    draw = random.Random(0)
    return [compare(make_table(draw, *arguments), "minimize") for _ in range(TABLES)]


def percent(found, holds):
    return f"{100 * sum(map(holds, found)) / len(found):5.1f}%"


def is_real(found):
    return not found.tied


def keeps_first(found):
    return "0" in [sample.name for sample in (found.ranked[0], *found.tied)]


def main():
    print(f"Of {TABLES} tables each")
    print("configs seeds noise              | equal: real lead, config 0 behind | 3 sd ahead: real lead")
    for configs, seeds, kind in CASES:
        equal, ahead = (comparisons(draw_table, [gap] + [0] * (configs - 1), seeds, kind) for gap in (0, 3))
        shares = [
            percent(equal, is_real),
            percent(equal, lambda found: not keeps_first(found)),
            percent(ahead, lambda found: is_real(found) and keeps_first(found)),
        ]
        print(f"{configs:7} {seeds:5} {kind:18}", *(f"{share:>18}" for share in shares), flush=True)

    print("20 configs, 5 seeds: config 0 is called tied")
    for title, *how in [
        ("5 sd behind one, like 18 others", draw_table, [0] * 19 + [5], 5, "matched"),
        ("5 sd behind all others", draw_table, [0] + [5] * 19, 5, "matched"),
        ("diverged on every seed", draw_diverged, 5),
        ("diverged on two seeds", draw_diverged, 2),
    ]:
        print(f"  {title:48}", percent(comparisons(*how), keeps_first), flush=True)

    print("Identical methods, 5 seeds: one is called better")
    for methods, for_each in [(2, False), (2, True), (3, True)]:
        title = f"{methods} methods, {'a search for each seed' if for_each else 'one search each'}"
        print(f"  {title:48}", percent(comparisons(draw_tuned, methods, for_each), is_real), flush=True)


if __name__ == "__main__":
    main()
