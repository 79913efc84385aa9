"""One config on all ranks and attempts, although each rank resolves its own interpolations."""

import contextlib
import pickle
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from omegaconf import DictConfig

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.program.configs import resolve_references
from ddp_launcher.protocol.node import Resolved
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank.reporter import Reporter

_PLAIN_PACKAGES = ("builtins", "datetime", "numpy", "pathlib", "uuid")

# A resolver whose arguments or code name one of these is meant to differ between ranks.
_NAMES_THE_RANK = re.compile(
    r"\b(RANK|(?i:(get_)?(local|global|node|group|role)_rank)|get_rank|current_device|SLURM_(PROC|LOCAL)ID)\b"
)

Call = tuple[str, str, str]  # resolver, config key, arguments


def agree(config: DictConfig, assignment: Assignment, reporter: Reporter) -> None:
    """Rank 0 calls the config's custom resolvers, and all ranks answer those calls with its values.

    The results are kept by call, and not written into the config. So the saved config keeps its interpolations,
    and an interpolation is computed again if the task changes its arguments.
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
            if not recording:
                return resolver(*args)
            with _names_used() as names:
                value = resolver(*args)
            if _is_plain(value) and not _NAMES_THE_RANK.search(" ".join([call[2], *names])):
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
            list(resolve_references(config, app_keys))  # this calls each resolver
        recording = False
        reporter.send(Resolved(pickle.dumps(values)))
    else:
        values.update(pickle.loads(reporter.wait_for_resolved()))


@contextlib.contextmanager
def _names_used() -> Iterator[set[str]]:
    """The global names, attributes and one-word strings in each function that runs meanwhile."""
    names: set[str] = set()

    def note(frame: FrameType, event: str, _argument: object) -> None:
        if event == "call":
            words = (item for item in frame.f_code.co_consts if isinstance(item, str) and item.isidentifier())
            names.update(frame.f_code.co_names, frame.f_code.co_freevars, words)

    if sys.getprofile():  # a profiler is running, and one written in C could not be restored
        yield names
        return
    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


def _is_plain(value: object) -> bool:
    """Objects such as a device or a module stay each rank's own."""
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    is_alive = callable(value) or hasattr(value, "__next__") or hasattr(value, "__spec__")
    return type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES and not is_alive
