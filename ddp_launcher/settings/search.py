"""The settings of `hydra/sweeper=ddp_optuna`, named as in Hydra's Optuna sweeper. docs/search.md explains each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_launcher.settings import parsers as p
from ddp_launcher.settings.schema import setting

DEFAULT_TRIALS = 20


@dataclass(frozen=True)
class SearchSettings:
    """`search/settings.py` checks the fields that take anything here, since that needs Optuna or the whole config."""

    params: list[str] = setting(p.ANYTHING)  # a mapping in the config, and overrides once it is read
    search_space: Any = setting(p.ANYTHING)  # an older form of `params`
    for_each: Any = setting(p.ANYTHING)
    n_trials: int | None = setting(p.whole(1))  # None only with a `budget_s`, once it is read
    budget_s: float | None = setting(p.seconds(zero=False))
    direction: list[str] = setting(p.ANYTHING, "minimize")
    metric: list[str] = setting(p.ANYTHING)
    objective: str = setting(p.word("auto", "returned", "last", "best"), "auto")
    sampler: Any = setting(p.ANYTHING, in_config={"_target_": None, "seed": None})
    pruner: Any = setting(p.ANYTHING, in_config="none")
    seed: int | None = setting(p.whole(0, 2**32 - 1))
    n_jobs: int | None = setting(p.JOB_COUNT, "auto")
    timeout_s: float | None = setting(p.seconds(zero=False))
    max_failure_rate: float = setting(p.FRACTION, 1.0)
    finalists: int = setting(p.whole(0), 0)
    final_params: list[str] = setting(p.ANYTHING)  # as `params`
    storage: Any = setting(p.ANYTHING)
    study_name: str | None = setting(p.TEXT)
    custom_search_space: Callable[..., None] | None = setting(p.ANYTHING)
