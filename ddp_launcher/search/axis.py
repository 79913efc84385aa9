"""One key of a search space, scaled to 0..1, so that a sampler can treat all kinds of keys alike."""

import math
import random
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution

_EDGE = 0.05  # the share of a range that counts as its end
_FEWEST_WITH_EDGES = 3  # of two values, each is at an end


class Range:
    def __init__(self, distribution: Any) -> None:
        kind = type(distribution).__name__  # Optuna 2 has a class for each kind of range, and calls a float's step q
        self._low, self._high = distribution.low, distribution.high
        self._type = int if kind.startswith("Int") else float
        self._step = getattr(distribution, "step", None) or getattr(distribution, "q", None)
        self._is_log = getattr(distribution, "log", "Log" in kind)
        margin = (self._step or 0) / 2  # so that the ends are drawn as often as the steps between them
        self._start = self._scaled(self._low - margin)
        self._width = self._scaled(self._high + margin) - self._start or 1.0

    def find(self, value: object) -> Any:
        """The value as a trial would have it. Raises ValueError if no trial can."""
        if not (_is_number(value) and isinstance(value, int | float) and self._low <= value <= self._high):
            raise ValueError(value)
        if self._step and abs(value - self._nearest(value)) > 1e-9 * self._step:
            raise ValueError(value)
        return round(value) if self._type is int else float(value)

    def anywhere(self, rng: random.Random) -> Any:
        return self._at(rng.random())

    def near(self, value: Any, deviation: float, rng: random.Random) -> Any:
        return self._at(_moved(self.place(value), deviation, rng))

    def place(self, value: float) -> float:
        return (self._scaled(value) - self._start) / self._width

    @property
    def size(self) -> float:
        """How many values it has."""
        if self._step or self._low == self._high:
            return float(1 + round((self._high - self._low) / (self._step or 1)))
        return math.inf

    def edge(self, value: Any) -> str:
        """Empty unless the value is at an end, or close to it."""
        place = 0 if value == self._low else 1 if value == self._high else self.place(value)
        is_low = place < _EDGE and self._low != 0  # nothing lies below no weight decay, or no dropout
        return "" if self.size < _FEWEST_WITH_EDGES else "lower" * is_low + "upper" * (place > 1 - _EDGE)

    def _scaled(self, value: float) -> float:
        return math.log(value) if self._is_log else value

    def _at(self, place: float) -> Any:
        if not 0 < place < 1:  # the end itself, without the logarithm's rounding error
            return self._nearest(self._high if place else self._low)
        scaled = self._start + place * self._width
        return self._nearest(math.exp(scaled) if self._is_log else scaled)

    def _nearest(self, value: float) -> Any:
        if self._step:
            value = self._low + round((value - self._low) / self._step) * self._step
            if self._type is float:  # a job should get 0.3, and not 0.30000000000000004
                value = round(value, 12 - math.floor(math.log10(self._step)))
        return self._type(min(max(value, self._low), self._high))


class Choices:
    """Numbers are put in order, at even distances. Other choices, such as a config group's, have no neighbours."""

    def __init__(self, distribution: CategoricalDistribution) -> None:
        choices: Any = distribution.choices
        self._is_ordered = all(map(_is_number, choices))
        self._choices: list[Any] = sorted(choices) if self._is_ordered else list(choices)

    def find(self, value: object) -> Any:
        """The value as a trial would have it. Raises ValueError if no trial can."""
        for choice in self._choices:
            if choice == value and isinstance(choice, bool) == isinstance(value, bool):
                return choice
        raise ValueError(value)

    def anywhere(self, rng: random.Random) -> Any:
        return rng.choice(self._choices)

    def near(self, value: Any, deviation: float, rng: random.Random) -> Any:
        if not self._is_ordered:
            return self.anywhere(rng) if rng.random() < 2 * deviation else value
        count = len(self._choices)
        return self._choices[min(int(_moved(self.place(value), deviation, rng) * count), count - 1)]

    def place(self, value: Any) -> float:
        """Choices without an order are a whole range apart."""
        index = self._choices.index(value)
        return (index + 0.5) / len(self._choices) if self._is_ordered else index

    @property
    def size(self) -> float:
        return len(set(map(repr, self._choices)))

    def edge(self, value: Any) -> str:
        if not self._is_ordered or self.size < _FEWEST_WITH_EDGES:
            return ""
        return {self._choices[0]: "lower" if value != 0 else "", self._choices[-1]: "upper"}.get(value, "")


Axis = Range | Choices


def axis_of(distribution: BaseDistribution) -> Axis:
    return Choices(distribution) if isinstance(distribution, CategoricalDistribution) else Range(distribution)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


def _moved(place: float, deviation: float, rng: random.Random) -> float:
    """Noise that leads past an end gives that end, since the best value is often there, such as no dropout."""
    return min(max(rng.gauss(place, deviation), 0), 1)
