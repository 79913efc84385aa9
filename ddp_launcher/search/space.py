"""Overrides as a search space, in the syntax of Hydra's Optuna sweeper."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna import Trial

from ddp_launcher.errors import LauncherError

log = logging.getLogger(__name__)

Suggest = Callable[[Trial], object]


class SearchSpace:
    def __init__(self, lines: Sequence[str], loader: ConfigLoader | None = None) -> None:
        parsed = OverridesParser.create(config_loader=loader).parse_overrides(list(lines))
        # Of two for one key the later wins, so the command line beats `params`.
        overrides = {override.get_key_element().lstrip("+"): override for override in parsed}.values()
        swept = [override for override in overrides if override.is_sweep_override()]
        self.lines = sorted(str(override.input_line) for override in swept)
        self._fixed = [str(override.input_line) for override in overrides if not override.is_sweep_override()]
        self._texts: dict[str, dict[str, str]] = {}  # key -> a choice's repr -> how to write it
        self._suggestions = [self._suggestion(override) for override in swept]

    def suggest(self, trial: Trial) -> None:
        for suggest in self._suggestions:
            suggest(trial)

    def overrides(self, params: Mapping[str, Any]) -> list[str]:
        return [
            f"{key}={self._texts.get(key, {}).get(repr(value), value)}" for key, value in params.items()
        ] + self._fixed

    def _suggestion(self, override: Override) -> Suggest:
        key, sweep = override.get_key_element(), override.value()
        if isinstance(sweep, IntervalSweep):
            low: Any = sweep.start
            high: Any = sweep.end
            is_log = "log" in sweep.tags
            if low > high or (is_log and low <= 0):
                raise LauncherError(f"{override.input_line} is not valid. Put the lower end first, above 0 for log.")
            if isinstance(low, int) and isinstance(high, int):
                return lambda trial: trial.suggest_int(key, low, high, log=is_log)
            return lambda trial: trial.suggest_float(key, low, high, log=is_log)
        if isinstance(sweep, RangeSweep) and not (sweep.shuffle or getattr(sweep, "transformers", None)):
            values = sweep.range()
            steps: Any = values if isinstance(values, range) else list(values)
            step: Any = abs(sweep.step)
            if steps:
                low, high = sorted((steps[0], steps[-1]))  # as everywhere in Hydra, a range leaves out its end
                if hydra.__version__.startswith("1.3."):  # whose own Optuna sweeper includes it
                    log.info(f"{override.input_line} is searched from {low} to {high}, without the range's end.")
                if isinstance(values, range):
                    return lambda trial: trial.suggest_int(key, low, high, step=step)
                return lambda trial: trial.suggest_float(key, low, high, step=step)
        items = list(override.sweep_iterator())
        choices: list[Any] = [Transformer.encode(item) for item in items]
        if not choices:
            raise LauncherError(f"{override.input_line} has no value to choose.")
        # Text is written as Hydra would, with its special characters escaped.
        self._texts[key] = {repr(choice): Transformer.str(item) for choice, item in zip(choices, items, strict=True)}
        return lambda trial: trial.suggest_categorical(key, choices)
