"""Which columns a table in the terminal shows, and which of them it keeps when it lacks room. CSV has them all."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

from ddp_launcher.results.configs import comparable
from ddp_launcher.results.rows import Results, Row

# These go by a result's name, which at worst costs a column its place on the screen.
_BOOKKEEPING = re.compile(
    r"runtime|per_s(ec|\b)|flos|throughput|(^|[_/.])(epoch|step|lr|learning_rate|grad_norm)[s_]?$", re.I
)
_SCORES = [re.compile(rf"(^|[_/.-])({words})($|[_/.-])", re.I) for words in ("val|valid|validation|eval|dev", "test")]
_FEWEST_TO_REPEAT = 3  # of different values. With fewer, two results may be equal by chance.


def shown_outputs(results: Results) -> list[str]:
    """The objectives, validation and test scores, other results, and bookkeeping. None that repeats another."""
    main = main_outputs(results)

    def place(name: str) -> int:
        is_score = any(pattern.search(name) for pattern in _SCORES)
        return 0 if name in main else 3 if _BOOKKEEPING.search(name) else 1 if is_score else 2

    return sorted(_without_repeats(results), key=place)


def main_outputs(results: Results) -> list[str]:
    """Those that always keep their place: the objectives, a validation score and a test score."""
    names = _without_repeats(results)
    scores = sorted((name for name in names if not _BOOKKEEPING.search(name)), key=lambda name: "loss" in name.lower())
    found = [next(filter(pattern.search, scores), None) for pattern in _SCORES]
    ranking = [each for each in results.objectives if each in results.outputs]
    objectives = [name for name in names if any(_repeats(each, name, results.rows) for each in ranking)]
    return list(dict.fromkeys(filter(None, [*objectives, *found]))) or [*filter(scores.__contains__, names), *names][:1]


def shown_settings(results: Results) -> list[str]:
    """Those that no override has set, apart from config values that only say which option of a group a job has."""
    groups = [key for key in results.swept if key not in results.config_keys]
    rows = [row for row in results.rows if row.config is not None]

    def follows_groups(key: str) -> bool:
        by_option: dict[Hashable, set[Hashable]] = defaultdict(set)
        by_run: dict[Hashable, set[Hashable]] = defaultdict(set)
        for row in rows:
            by_option[comparable([row.get(group) for group in groups])].add(value := comparable(row.get(key)))
            by_run[row.sweep, row.record.run].add(value)
        # One run reads one version of the config files, so a difference within it does not come from an edit.
        return all(len(each) == 1 for each in by_option.values()) and any(len(each) > 1 for each in by_run.values())

    from_config = set(results.columns_from("config"))
    return [name for name in results.also_differing if not (groups and name in from_config and follows_groups(name))]


def repeating_outputs(results: Results) -> set[str]:
    return set(results.outputs) - set(_without_repeats(results))


def _without_repeats(results: Results) -> list[str]:
    """A returned number that is also logged is shown under its logged name."""
    names, rows = results.objectives_first, results.rows
    named = [name for name in names if name != "value"]
    kept: list[str] = []
    for name in names:
        may_be_chance = len({comparable(row.cells[name]) for row in rows if name in row.cells}) < _FEWEST_TO_REPEAT
        others = named if name == "value" else [] if may_be_chance or name in results.objectives else kept
        if name.endswith("_epoch") and name not in results.objectives:  # Lightning logs a mean under both names
            others = [*others, name.removesuffix("_epoch")]
        if not any(_repeats(name, other, rows) for other in others):
            kept.append(name)
    return kept


def _repeats(name: str, other: str, rows: Sequence[Row]) -> bool:
    return all(
        other in row.cells and comparable(row.cells[name]) == comparable(row.cells[other])
        for row in rows
        if name in row.cells
    )
