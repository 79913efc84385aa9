"""Overrides as a search space, in the syntax of Hydra's Optuna sweeper."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna.trial import BaseTrial

from ddp_launcher.errors import LauncherError
from ddp_launcher.search.overrides import as_text, each_value, grid, merged
from ddp_launcher.settings.keys import key_of

Suggest = Callable[[BaseTrial], object]


class SearchSpace:
    def __init__(
        self,
        lines: Sequence[str],
        mean_over: Sequence[str] = (),
        suggest_more: Suggest | None = None,
        loader: ConfigLoader | None = None,
    ) -> None:
        """Of two `lines` for one key the later wins. `suggest_more` is the user's `custom_search_space`."""
        self._loader, self._suggest_more = loader, suggest_more
        self._parsed = parsed = {key_of(str(each.input_line)): each for each in self.parse(lines)}
        swept = {key: each for key, each in parsed.items() if each.is_sweep_override()}
        self.lines = sorted(str(each.input_line) for each in swept.values())  # a resume must have the same
        self.keys = {key: each.get_key_element() for key, each in parsed.items()}  # as typed, with any leading +
        self.fixed = {key: str(each.input_line) for key, each in parsed.items() if key not in swept}
        self.repeated = {key: each_value(parsed[key], "hydra.launcher.mean_over") for key in mean_over if key in parsed}
        self.repeats = grid(self.repeated.values())  # the overrides that tell a trial's jobs apart
        self._texts: dict[str, dict[str, str]] = {}  # key -> a choice's repr -> how to write it
        self._suggestions = {key: self._suggestion(each) for key, each in swept.items() if key not in mean_over}
        self.tuned = list(self._suggestions)
        self.has_draws = bool(self._suggestions or suggest_more)  # a method of a comparison may have nothing to tune

    @property
    def choices(self) -> list[str]:
        """An override for each value of each `choice`."""
        return [f"{key}={text}" for key, texts in self._texts.items() for text in texts.values()]

    def parse(self, lines: Sequence[str]) -> list[Override]:
        return OverridesParser.create(config_loader=self._loader).parse_overrides(list(lines))

    def may_have(self, key: str, value: Any, default: object) -> bool:
        """Whether a trial's job can have this value. `default` is the key's value in the config without an override."""
        if (override := self._parsed.get(key)) is None:
            return default is not None and value == default  # with `seed: null`, each run has luck of its own
        sweep: Any = override.value()
        if isinstance(sweep, IntervalSweep):
            ends: Any = sweep.start, sweep.end
            return isinstance(value, int | float) and ends[0] <= value <= ends[1]
        if isinstance(sweep, RangeSweep) and not getattr(sweep, "transformers", None):
            if not isinstance(value, int | float):
                return False
            if isinstance(values := sweep.range(), range):
                return value in values  # it may be too long to list
            return any(math.isclose(each, value, rel_tol=1e-12) for each in values)  # a trial gets 0.7 + 0.1 as 0.8
        return any(each.value() == value for each in self.parse(each_value(override, "hydra.sweeper.params")))

    def suggest(self, trial: BaseTrial) -> None:
        for suggest in self._suggestions.values():
            suggest(trial)
        if self._suggest_more:
            self._suggest_more(trial)

    def drawn(self, params: Mapping[str, Any]) -> list[str]:
        """The overrides for a trial's drawn values."""
        for name in params:
            key = key_of(name)
            if key in self.keys and (key not in self._suggestions or name != self.keys[key]):
                raise LauncherError(
                    f"hydra.sweeper.custom_search_space draws {name}, and an override sets {self.keys[key]} too. "
                    "Remove one of them."
                )
        texts = self._texts
        return [f"{name}={texts.get(name, {}).get(repr(value)) or as_text(value)}" for name, value in params.items()]

    def overrides(self, drawn: Sequence[str], repeat: int = 0) -> list[str]:
        """All overrides of one of a trial's jobs."""
        return merged(drawn, self.repeats[repeat], self.fixed.values())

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
                if isinstance(values, range):
                    return lambda trial: trial.suggest_int(key, low, high, step=step)
                # Hydra's 0.7 + 0.1 is just below 0.8, and Optuna would then leave that value out.
                low, high = (round(end, 12 - math.floor(math.log10(step))) for end in (low, high))
                return lambda trial: trial.suggest_float(key, low, high, step=step)
        items = list(override.sweep_iterator())
        choices: list[Any] = [Transformer.encode(item) for item in items]
        if not choices:
            raise LauncherError(f"{override.input_line} has no value to choose.")
        # Text is written as Hydra would, with its special characters escaped.
        self._texts[key] = {repr(choice): Transformer.str(item) for choice, item in zip(choices, items, strict=True)}
        return lambda trial: trial.suggest_categorical(key, choices)
