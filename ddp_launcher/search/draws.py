"""What Optuna knows of a trial, as text for the trial's records. A resume builds the study from these again.

Samplers and pruners keep their state in a trial's `system_attrs`: the generation of CMA-ES and NSGA-II, the place in a
grid, the rungs of successive halving.
"""

import json
from typing import Any

from optuna.distributions import CategoricalDistribution, distribution_to_json, json_to_distribution
from optuna.trial import FrozenTrial

_TUPLE = "__tuple__"  # a sampler looks a value up among the choices, where (1, 2) is not [1, 2]


def plain(value: Any) -> Any:
    """The same value, with NumPy's scalars turned into Python's numbers and strings."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return value.item() if hasattr(value, "item") and getattr(value, "shape", None) == () else value


def dumps(value: Any) -> str:
    return json.dumps(_mark_tuples(plain(value)), default=repr)


def loads(text: str) -> Any:
    return json.loads(text, object_hook=lambda found: tuple(found[_TUPLE]) if _TUPLE in found else found)


def describe(trial: FrozenTrial) -> dict[str, Any]:
    distributions = {
        name: list(each.choices) if isinstance(each, CategoricalDistribution) else distribution_to_json(each)
        for name, each in trial.distributions.items()
    }
    attrs = {"user_attrs": trial.user_attrs, "system_attrs": trial.system_attrs}
    return {"params": trial.params, "distributions": distributions, **attrs}


def trial_options(described: dict[str, Any]) -> dict[str, Any]:
    """For `optuna.trial.create_trial`."""
    distributions = {
        name: CategoricalDistribution(each) if isinstance(each, list) else json_to_distribution(each)
        for name, each in described["distributions"].items()
    }
    return {**described, "distributions": distributions}


def _mark_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mark_tuples(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(map(_mark_tuples, value))
        return {_TUPLE: items} if isinstance(value, tuple) else items
    return value
