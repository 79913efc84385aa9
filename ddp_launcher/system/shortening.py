"""Shortening overrides and table cells so that those that differ still look different."""

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

_LONG_FLOAT = re.compile(r"-?\d+\.\d{5,}(e[-+]?\d+)?", re.ASCII)
_WORD = re.compile(r"[^/_,: ]+|.", re.DOTALL)
# Whether keys lose their leading parts, and the greatest width of a value. Tried in turn until the label fits.
_SQUEEZES = ((False, 40), (True, 40), (True, 24), (True, 12))
_MOST_VALUES = 100  # of one key, to be compared with each other


class JobLabels:
    """Names a job by the overrides that tell it from the other jobs of its sweep."""

    def __init__(self, overrides: Iterable[str], shared: Collection[str]) -> None:
        """`overrides` are those of all jobs, as far as they are known. The `shared` ones are in every job."""
        self._overrides, self._shared = {*overrides, *shared}, shared
        self._short_values = functools.cache(self._shorten_values)

    def fit(self, overrides: Sequence[str], width: int) -> str:
        """Wider than `width` if the swept keys need more room, since none of them is ever left out."""
        own = [override for override in overrides if override not in self._shared]
        if not own:  # no other job differs from this one
            return cut_middle(" ".join(overrides), width)
        label, parts = " ".join(own), [override.partition("=") for override in own]
        for cuts_keys, value_width in _SQUEEZES:
            if len(label) <= width:
                break
            keys = _shortest_endings({*self._values, *(key for key, _, _ in parts)}) if cuts_keys else {}
            label = " ".join(
                keys.get(key, key) + equals + self._short_values(key, value_width).get(value, _rounded(value))
                for key, equals, value in parts
            )
        return label

    @functools.cached_property
    def _values(self) -> dict[str, list[str]]:
        by_key = defaultdict(list)
        for key, _, value in (override.partition("=") for override in self._overrides):
            by_key[key].append(value)
        return dict(by_key)

    def _shorten_values(self, key: str, width: int) -> dict[str, str]:
        values = self._values.get(key, [])
        if len(values) > _MOST_VALUES and _LONG_FLOAT.fullmatch(max(values, key=len)):
            # These are a search's draws. Some would round alike by chance, and be shown in full.
            return {}
        return shorten_apart(values, lambda value: cut_middle(_rounded(value), width))


def shorten_apart(texts: Iterable[str], cut: Callable[[str], str]) -> dict[str, str]:
    """Each text as `cut` gives it. Texts that would look equal show the words in which they differ, however long."""
    short = {text: cut(text) for text in texts}
    for group in _clashes(short):
        differing = _differing_words(group)
        also_cut = {text: cut(words) for text, words in differing.items()}
        short |= differing if _clashes(also_cut) else also_cut
    return short | {text: text for group in _clashes(short) for text in group}


def cut_middle(text: str, width: int) -> str:
    """Paths and names often differ only at their ends."""
    half = (width - 1) // 2
    return text if len(text) <= width else f"{text[:half]}…{text[len(text) - half :]}"


def _rounded(value: str) -> str:
    return f"{float(value):.4g}" if _LONG_FLOAT.fullmatch(value) else value


def _clashes(short: Mapping[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for text, shown in short.items():
        groups[shown].append(text)
    return [group for group in groups.values() if len(group) > 1]


def _differing_words(texts: list[str]) -> dict[str, str]:
    """Leaves out the words with which all of the texts begin and end."""
    split = [_WORD.findall(text) for text in texts]
    start = _count_equal(split)
    end = _count_equal([words[start:][::-1] for words in split])
    return {
        text: "…" * bool(start) + "".join(words[start : len(words) - end]) + "…" * bool(end)
        for text, words in zip(texts, split, strict=True)
    }


def _count_equal(lists: list[list[str]]) -> int:
    """How many first items all of the lists have in common."""
    return len(list(itertools.takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _shortest_endings(keys: Collection[str]) -> dict[str, str]:
    """`model.optimizer.lr` becomes `lr`, or `optimizer.lr` if another key ends in `lr` too."""
    endings = {key: [key.lstrip("+").split(".", cuts)[-1] for cuts in range(key.count("."), -1, -1)] for key in keys}
    counts = Counter(ending for each in endings.values() for ending in each)
    return {
        key: next((ending for ending in each if counts[ending] == 1 and not ending[:1].isdigit()), key)
        for key, each in endings.items()
        if not key.startswith("~")  # without its ~, a deletion would read as a setting
    }
