"""`metrics.jsonl` in a job's folder: the values that rank 0 has logged or collected, over all attempts."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ddp_launcher.protocol.node import METRICS_FILE

Curve = list[tuple[int, float]]  # steps and values


class Curves(dict[str, Curve]):
    """By metric. A later attempt takes the place of the earlier ones from the step at which it begins.

    Once the script has logged a name itself, no collected value of that name counts, whether earlier or later.
    """

    def __init__(self) -> None:
        self._attempts: dict[str, object] = {}  # that of each metric's latest point
        self.collected: set[str] = set()

    def add(self, step: int, attempt: object, values: Mapping[str, float], is_collected: bool = False) -> None:
        for name, value in values.items():
            if is_collected and name not in self:
                self.collected.add(name)
            elif is_collected and name not in self.collected:
                continue
            elif not is_collected and name in self.collected:
                self.collected.remove(name)
                self[name] = []
            if self._attempts.setdefault(name, attempt) != attempt:
                self._attempts[name], self[name] = attempt, [point for point in self[name] if point[0] < step]
            self.setdefault(name, []).append((step, value))


def read_curves(path: Path) -> Curves:
    curves = Curves()
    for line in _read_lines(path):
        curves.add(*line)
    return curves


def append_line(folder: str, line: bytes) -> None:
    with contextlib.suppress(OSError):  # the record's own write reports a full disk
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, METRICS_FILE), "ab") as file:
            file.write(line)


def has_lines(path: Path) -> bool:
    return next(_read_lines(path), None) is not None


def for_record(value: float) -> float | str:
    """Records are strict JSON, which has no NaN or infinity, so those are stored as text that `float` reads."""
    return value if math.isfinite(value) else str(value)


def _read_lines(path: Path) -> Iterator[tuple[int, object, dict[str, float], bool]]:
    """The arguments of `Curves.add`, for each of our lines that was written whole."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text, parse_int=_parse_int)
                step, attempt, _ = line.pop("step"), line.pop("_attempt"), line.pop("_time", None)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                continue  # torn by a full disk, or a line that the script has written to a file of the same name
            if type(step) is int:
                values = {name: value for name, value in line.items() if isinstance(value, int | float)}
                yield step, attempt, values, "_source" in line


def _parse_int(text: str) -> float:
    """A number that is too large for a float becomes infinity, so that nothing overflows later."""
    return int(text) if len(text) < 300 else float(text)
