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

    Where the script gives no step, each attempt counts from 0, though it may have loaded a checkpoint. Its points then
    follow the earlier ones, so that a best value from before an interruption is not lost.

    Once the script has logged a name itself, no collected value of that name counts, whether earlier or later.
    """

    def __init__(self) -> None:
        self._attempts: dict[str, object] = {}  # that of each metric's latest point
        self._offsets: dict[str, int] = {}  # added to that attempt's counted steps
        self._companions: dict[str, set[str]] = {}  # for each metric with counted steps, the names on all of its lines
        self.collected: set[str] = set()

    def add(
        self,
        step: int,
        attempt: object,
        values: Mapping[str, float],
        is_collected: bool = False,
        is_counted: bool = False,
    ) -> None:
        for name, value in values.items():
            if is_collected and name not in self:
                self.collected.add(name)
            elif is_collected and name not in self.collected:
                continue
            elif not is_collected and name in self.collected:
                self.collected.remove(name)
                self[name] = []
            curve = self.setdefault(name, [])
            if self._attempts.get(name) != attempt:
                # The names of one line get one offset, so that they still have the same step.
                self._offsets[name] = max(self._offset(each, attempt) for each in values) if is_counted else 0
                self._attempts[name] = attempt
                curve[:] = [point for point in curve if is_counted or point[0] < step]
            if is_counted:
                self._companions.setdefault(name, set(values)).intersection_update(values)
            else:
                self._companions.pop(name, None)
                # MLflow cannot tell step 0 from no step, so only the next one shows that the attempt has begun anew.
                if offset := self._offsets.pop(name, 0):
                    curve[:] = [(earlier - offset, point) for earlier, point in curve if earlier >= offset]
            curve.append((step + self._offsets.get(name, 0), value))

    def _offset(self, name: str, attempt: object) -> int:
        if self._attempts.get(name) == attempt:
            return self._offsets.get(name, 0)
        return curve[-1][0] + 1 if (curve := self.get(name)) else 0

    def is_counted(self, name: str) -> bool:
        return name in self._companions

    def share_steps(self, name: str, other: str) -> bool:
        """Whether a step of one metric means the same moment as that step of the other."""
        if not (self.is_counted(name) or self.is_counted(other)):
            return True
        is_one_for_one = [step for step, _ in self[name]] == [step for step, _ in self[other]]
        return is_one_for_one or other in self._companions.get(name, ()) or name in self._companions.get(other, ())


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


def _read_lines(path: Path) -> Iterator[tuple[int, object, dict[str, float], bool, bool]]:
    """The arguments of `Curves.add`, for each of our lines that was written whole."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text, parse_int=_parse_int)
                step, attempt, _ = line.pop("step"), line.pop("_attempt"), line.pop("_time", None)
            except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
                continue  # torn by a full disk, or a line that the script has written to a file of the same name
            if type(step) is int:
                is_counted = line.pop("_counted", None) is True
                values = {name: value for name, value in line.items() if isinstance(value, int | float)}
                yield step, attempt, values, "_source" in line, is_counted


def _parse_int(text: str) -> float:
    """A number that is too large for a float becomes infinity, so that nothing overflows later."""
    return int(text) if len(text) < 300 else float(text)
