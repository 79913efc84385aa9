"""`metrics.jsonl` in a job's folder: one line for each call of `log_metrics` on rank 0, over all attempts."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ddp_launcher.protocol.node import METRICS_FILE

Curve = list[tuple[int, float]]  # steps and values


def read_curves(folder: str | Path) -> dict[str, Curve]:
    """By metric. A later attempt takes the place of the earlier ones from the step at which it begins."""
    curves: dict[str, Curve] = {}
    attempts: dict[str, object] = {}
    for line in _read_lines(folder):
        step, attempt = line.pop("step"), line.pop("_attempt")
        for name, value in line.items():
            if name != "_time":
                if attempts.setdefault(name, attempt) != attempt:
                    attempts[name], curves[name] = attempt, [point for point in curves[name] if point[0] < step]
                curves.setdefault(name, []).append((step, value))
    return curves


def append_line(folder: str, line: bytes) -> None:
    with contextlib.suppress(OSError):  # the record's own write reports a full disk
        os.makedirs(folder, exist_ok=True)
        with open(os.path.join(folder, METRICS_FILE), "ab") as file:
            file.write(line)


def forget_attempts(folder: str) -> None:
    if next(_read_lines(folder), None):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(folder, METRICS_FILE))


def for_record(value: float) -> float | str:
    """Records are strict JSON, which has no NaN or infinity, so those are stored as text that `float` reads."""
    return value if math.isfinite(value) else str(value)


def _read_lines(folder: str | Path) -> Iterator[dict[str, Any]]:
    with contextlib.suppress(OSError), open(os.path.join(folder, METRICS_FILE), "rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:  # torn by a full disk
                continue
            # The script may keep lines of its own in a file of this name.
            if isinstance(line, dict) and line.keys() >= {"step", "_attempt"}:
                yield line
