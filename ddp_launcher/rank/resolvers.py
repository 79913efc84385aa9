"""One config on all ranks and attempts, although each rank resolves its own interpolations."""

import contextlib
import pickle
import re
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from ddp_launcher.hydra_adapter.internals import hydra_state
from ddp_launcher.protocol import Assignment
from ddp_launcher.rank.reporter import Reporter

_PLAIN_PACKAGES = ("builtins", "datetime", "numpy", "pathlib", "uuid")

Call = tuple[str, str, str]  # resolver, config key, arguments


def agree(config: DictConfig, assignment: Assignment, reporter: Reporter) -> None:
    """Rank 0 calls the config's custom resolvers, and all ranks answer those calls with its values.

    Calls are fixed, not config values: the saved config keeps its interpolations, and one whose arguments the
    task changes is computed again.
    """
    app_keys = [key for key in config if key != "hydra"]
    used = set(re.findall(r"\$\{\s*([\w.-]+)\s*:", str([value for _, value in config.items_ex(False, app_keys)])))
    custom = set(filter(hydra_state.is_custom, used))
    if not custom:
        return
    values: dict[Call, Any] = {}
    recording = False

    def fixed(name: str, resolver: hydra_state.Resolver) -> hydra_state.Resolver:
        def resolve(*args: Any) -> Any:
            call = (name, *hydra_state.describe_call(*args))
            if call in values:
                return values[call]
            value = resolver(*args)
            if recording and _is_plain(value):
                values[call] = value
            return value

        return resolve

    registered = hydra_state.resolvers()
    registered.update({name: fixed(name, registered[name]) for name in custom & registered.keys()})
    if assignment.start.resolved is not None:
        values.update(pickle.loads(assignment.start.resolved))
    elif assignment.rank == 0:
        recording = True
        with hydra_state.current_job(config):
            _touch(config, app_keys)
        recording = False
        reporter.resolved(pickle.dumps(values))
    else:
        values.update(pickle.loads(reporter.wait_for_resolved()))


def _touch(node: Any, keys: Any) -> None:
    for key in keys:
        # A value that cannot be resolved yet is the task's business, if it ever reads it.
        with contextlib.suppress(Exception):
            child = node[key]
            if isinstance(child, DictConfig | ListConfig) and not OmegaConf.is_interpolation(node, key):
                _touch(child, list(child) if isinstance(child, DictConfig) else range(len(child)))


def _is_plain(value: object) -> bool:
    """Objects such as a device or a module stay each rank's own."""
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    is_alive = callable(value) or hasattr(value, "__next__") or hasattr(value, "__spec__")
    return type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES and not is_alive
