"""The cases and their marked lines, read from the source so that the reader need not import torch and Lightning."""

import ast
import re
import sys
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path(__file__).parent / "cases"


@dataclass
class Case:
    name: str
    file: str
    lines: dict[int, int]  # where each rank is stuck
    awaited: list[int]  # the ranks that the others wait for
    needs: list[str]


def read_cases(file, needs=()):
    source = (FOLDER / file).read_text()
    lines = source.splitlines()
    cases = []
    for function in ast.parse(source).body:
        if isinstance(function, ast.FunctionDef) and function.decorator_list:
            options = {each.arg: ast.literal_eval(each.value) for each in function.decorator_list[0].keywords}
            cases.append(case := Case(function.name, file, {}, [], [*needs, *options.get("needs", [])]))
            for number in range(function.lineno, function.end_lineno + 1):
                if marker := re.search(r"# (stuck|awaited): (.*)", lines[number - 1]):
                    ranks = list(map(int, marker[2].split(",")))
                    case.lines.update(dict.fromkeys(ranks, number))
                    case.awaited += ranks if marker[1] == "awaited" else []
    return cases


DEADLOCKS = read_cases("deadlocks.py", needs=["recorder"])
STALLS, HEALTHY = map(read_cases, ["stalls.py", "healthy.py"])
CASES = [*DEADLOCKS, *STALLS, *HEALTHY]


def sweep_command(cases, *overrides):
    """One sweep that runs these cases at once, with job numbers in this order."""
    return [sys.executable, FOLDER / "app.py", "-m", f"case={','.join(case.name for case in cases)}", *overrides]
