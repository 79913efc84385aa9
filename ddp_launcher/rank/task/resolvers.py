"""What a custom resolver gives on each rank: a random name must be one name, and a value made from the rank its own.

Before the task, every rank calls the config's resolvers, and rank 0 compares the values. Where they differ:

| Called again on rank 0, it gives    | Its code names the rank | It does not     |
|-------------------------------------|-------------------------|-----------------|
| The same value                      | Each rank's own value   | Ask the user    |
| Another value, or it reads the time | Ask the user            | Rank 0's value  |

The user answers with `use_cache=True` for rank 0's value, or passes the rank as an argument. There is nothing to ask if
the script has never read its rank.
"""

import contextlib
import datetime
import functools
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.errors import JobError
from ddp_launcher.program.configs import resolve_references
from ddp_launcher.protocol.node import Resolved
from ddp_launcher.protocol.rank import Assignment
from ddp_launcher.rank.reporter import Reporter
from ddp_launcher.rank.task.variable_reads import VariableReads

_PLAIN_PACKAGES = ("builtins", "datetime", "numpy", "pathlib", "uuid")
_NAMES_THE_RANK = re.compile(
    r"\b(RANK|(?i:(get_)?(local|global|node|group|role)_rank)|get_rank|current_device|SLURM_(PROC|LOCAL)ID)\b"
)
_REPEATS = 30  # a coin shows the same side so often once in a billion tries
_PEER_WAIT_S = 10  # not for ever, since a script may enter Hydra on rank 0 alone

Call = tuple[str, str, str]  # resolver, config key, arguments


@dataclass
class _Result:
    """Of a rank's first call."""

    value: Any
    call_again: Callable[[], Any]
    names_rank: bool
    reads_time: bool
    is_cached: bool

    def is_steady(self) -> bool:
        try:
            return all(_are_equal(self.call_again(), self.value) for _ in range(_REPEATS))
        except Exception:  # as when the first call has made a folder
            return False


@dataclass
class _Agreement:
    """From rank 0, for all ranks and attempts. The values stay out of the config, which keeps its interpolations."""

    values: dict[Call, Any] = field(default_factory=dict)
    must_match: set[Call] = field(default_factory=set)  # a rank that has got another value for these stops the job


def agree(config: DictConfig, assignment: Assignment, reporter: Reporter, reads: VariableReads) -> None:
    """Afterwards the resolvers answer with the agreed values, until the task changes their arguments."""
    app_keys = [key for key in config if key != "hydra"]
    used = set(re.findall(r"\$\{\s*([\w.-]+)\s*:", str([value for _, value in config.items_ex(False, app_keys)])))
    registered = hydra_state.resolvers()
    custom = {name: registered[name] for name in filter(hydra_state.is_custom, used & registered.keys())}
    if not custom:
        return
    agreement: _Agreement | None = pickle.loads(assignment.start.resolved) if assignment.start.resolved else None
    if agreement is None or agreement.must_match:
        results = _call_all(custom, config, app_keys)
        with hydra_state.current_job(config):
            agreement = agreement or _exchange(results, assignment, reporter, reads.include_rank)
        _check(agreement, {call: result.value for call, result in results.items()})

    def resolve(name: str, *args: Any) -> Any:
        call = (name, *hydra_state.describe_call(*args))
        return agreement.values[call] if call in agreement.values else custom[name](*args)

    registered.update({name: functools.partial(resolve, name) for name in custom})


def _call_all(custom: dict[str, hydra_state.Resolver], config: DictConfig, keys: list[Any]) -> dict[Call, _Result]:
    """The results that are plain data."""
    results: dict[Call, _Result] = {}

    def call_uncached(name: str, args: tuple[Any, ...]) -> Any:
        with hydra_state.without_cached_values(config, name):
            return custom[name](*args)

    def record(name: str, *args: Any) -> Any:
        call = (name, *hydra_state.describe_call(*args))
        if call in results:
            return results[call].value
        with _tracing() as trace:
            value = custom[name](*args)
        if _is_plain(value):
            is_cached = bool(OmegaConf.get_cache(config)[name])
            names_rank = "rank" in trace.names or bool(_NAMES_THE_RANK.search(" ".join([call[2], *trace.names])))
            result = _Result(value, lambda: call_uncached(name, args), names_rank, trace.reads_time, is_cached)
            # None of the resolver's code runs if a second key finds the value in the cache.
            same_call = (each for (other, _, text), each in results.items() if (other, text) == (name, call[2]))
            results[call] = next(same_call, result) if is_cached else result
        return value

    hydra_state.resolvers().update({name: functools.partial(record, name) for name in custom})
    with hydra_state.current_job(config):
        list(resolve_references(config, keys))
    hydra_state.resolvers().update(custom)
    return results


def _exchange(results: dict[Call, _Result], assignment: Assignment, reporter: Reporter, knows_rank: bool) -> _Agreement:
    if assignment.rank != 0:
        reporter.send(Resolved(assignment.rank, pickle.dumps({call: each.value for call, each in results.items()})))
        if not (received := reporter.wait_for_resolved([0])):
            raise JobError("the job was stopped before the task began")
        agreement: _Agreement = pickle.loads(received[0])
        return agreement
    peers = range(1, assignment.world_size)
    answers = [pickle.loads(values) for values in reporter.wait_for_resolved(peers, _PEER_WAIT_S).values()]
    agreement = _decide(results, answers, has_all_answers=len(answers) == len(peers))
    if not knows_rank:
        agreement.must_match.clear()
    for answer in answers:
        _check(agreement, answer)
    reporter.send(Resolved(0, pickle.dumps(agreement)))
    return agreement


def _decide(results: dict[Call, _Result], answers: list[dict[Call, Any]], *, has_all_answers: bool) -> _Agreement:
    agreement = _Agreement()
    for call, result in results.items():
        if has_all_answers and all(_are_equal(answer.get(call, result.value), result.value) for answer in answers):
            if not result.names_rank:  # a later attempt may run on other devices
                agreement.values[call] = result.value
        elif not (result.names_rank and result.is_steady()):
            agreement.values[call] = result.value
            if not result.is_cached and (result.names_rank or (not result.reads_time and result.is_steady())):
                agreement.must_match.add(call)
    return agreement


def _check(agreement: _Agreement, own: dict[Call, Any]) -> None:
    for call in sorted(agreement.must_match & own.keys()):
        if not _are_equal(own[call], agreement.values[call]):
            name, key, _ = call
            raise JobError(
                f"the resolver {name} gives {key} another value on each rank, which may be chance or on purpose. "
                "For rank 0's value on all ranks, register it with use_cache=True. For each rank's own, give it "
                "${oc.env:RANK} as an argument."
            )


@dataclass
class _Trace:
    names: set[str] = field(default_factory=set)  # the globals, attributes and one-word strings in the code that ran
    reads_time: bool = False

    def note(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call":
            words = (item for item in frame.f_code.co_consts if isinstance(item, str) and item.isidentifier())
            self.names.update(frame.f_code.co_names, frame.f_code.co_freevars, words)
        elif event == "c_call":
            owner = getattr(function, "__self__", None)
            self.reads_time |= owner is time or owner is datetime.datetime or owner is datetime.date


@contextlib.contextmanager
def _tracing() -> Iterator[_Trace]:
    trace = _Trace()
    if sys.getprofile():  # a profiler is running, and one written in C could not be restored
        yield trace
        return
    sys.setprofile(trace.note)
    try:
        yield trace
    finally:
        sys.setprofile(None)


def _are_equal(one: object, other: object) -> bool:
    with contextlib.suppress(ValueError):  # arrays compare by element
        if one == other:
            return True
    return pickle.dumps(one) == pickle.dumps(other)  # also for NaN


def _is_plain(value: object) -> bool:
    """Objects such as a device or a module stay each rank's own."""
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    is_alive = callable(value) or hasattr(value, "__next__") or hasattr(value, "__spec__")
    return type(value).__module__.partition(".")[0] in _PLAIN_PACKAGES and not is_alive
