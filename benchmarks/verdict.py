"""How often the verdict calls a lead real, in simulated tables whose true means are known."""

import random

from ddp_launcher.results.verdict import Sample, compare

TABLES = 1000
CASES = [  # configs, seeds, and how the configs' seeds relate
    (2, 5, "matched"),
    (3, 5, "matched"),
    (5, 5, "matched"),
    (10, 5, "matched"),
    (5, 5, "shared"),
    (5, 5, "unmatched"),
    (5, 2, "matched"),
    (5, 10, "matched"),
]


def draw_table(draw, configs, seeds, ahead, kind):
    """Each run has noise with a standard deviation of 1, and config 0 is `ahead` of the others."""
    shared = 0.8 * (kind == "shared")  # the part of the variance that comes with the seed, whatever the config
    luck = [draw.gauss(0, shared**0.5) for _ in range(seeds)]
    return [
        Sample(
            str(config),
            {
                seed + seeds * config * (kind == "unmatched"): draw.gauss(mean + luck[seed], (1 - shared) ** 0.5)
                for seed in range(seeds)
            },
        )
        for config, mean in enumerate([ahead] + [0] * (configs - 1))
    ]


def comparisons(configs, seeds, ahead, kind):
    draw = random.Random(0)
    return [compare(draw_table(draw, configs, seeds, ahead, kind), "maximize") for _ in range(TABLES)]


def main():
    print(f"Of {TABLES} tables each, in percent")
    print("configs  seeds  kind       | equal: real lead, any behind | 3 sd ahead: leads, real lead")
    for configs, seeds, kind in CASES:
        equal, ahead = comparisons(configs, seeds, 0, kind), comparisons(configs, seeds, 3, kind)
        counts = [
            sum(not each.tied for each in equal),
            sum(len(each.tied) < configs - 1 for each in equal),
            sum(each.ranked[0].name == "0" for each in ahead),
            sum(each.ranked[0].name == "0" and not each.tied for each in ahead),
        ]
        print(f"{configs:7}  {seeds:5}  {kind:10}", *(f"{100 * count / TABLES:14.1f}" for count in counts), flush=True)


if __name__ == "__main__":
    main()
