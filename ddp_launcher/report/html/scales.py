"""Which keys a search has drawn from a logarithmic range, and which from a linear one."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, RangeSweep
from hydra.errors import HydraException

from ddp_launcher.results.rows import SweepJobs


def declared_scales(sweep: SweepJobs) -> dict[str, str]:
    """`log` or `linear`, by key. A key with a list of choices has neither."""
    trials = [record.trial for record in sweep.table.contenders if record.trial]
    lines = dict.fromkeys(line for trial in trials for line in trial.space)  # each cell may have its own space
    scales = dict(_of_overrides(lines if trials else _saved_overrides(sweep.dir)))
    for trial in trials:
        # Only its draws show what `custom_search_space` has declared.
        if trial.draw and any(name.lstrip("+") not in scales for name in trial.params):
            scales |= _of_draw(trial.draw)
    return {key: scale for key, scale in scales.items() if scale}


def _of_overrides(lines: Iterable[str]) -> Iterator[tuple[str, str]]:
    parser = OverridesParser.create()
    for line in lines:
        with contextlib.suppress(HydraException):  # written for another version of Hydra, or it has a `${...}`
            override = parser.parse_override(line)
            values: Any = override.value() if override.is_sweep_override() else None
            scale = (
                ("log" if "log" in values.tags else "linear") if isinstance(values, IntervalSweep | RangeSweep) else ""
            )
            yield override.key_or_group, scale


def _of_draw(draw: str) -> dict[str, str]:
    """It reads the JSON of search/draws.py, so that a report needs no Optuna."""
    scales = {}
    for name, saved in json.loads(draw)["trial"]["distributions"].items():
        scale = ""
        if isinstance(saved, str):
            distribution = json.loads(saved)
            is_log = distribution["attributes"].get("log") or "Log" in distribution["name"]  # the latter in Optuna 2
            scale = "log" if is_log else "linear"
        scales[name.lstrip("+")] = scale
    return scales


def _saved_overrides(sweep_dir: Path) -> list[str]:
    """The space of any other sweeper, from the config that Hydra saves for a sweep."""
    try:
        hydra = yaml.load((sweep_dir / "multirun.yaml").read_bytes(), yaml.BaseLoader)["hydra"]
        params = hydra["sweeper"].get("params")
        lines = [f"{key}={values}" for key, values in params.items()] if isinstance(params, dict) else []
        return [*lines, *hydra["overrides"]["task"]]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        return []
