"""Whatever a task returns or raises, the launcher gets text and JSON that it can print, store and compare."""

import functools
import itertools
import json
import math
import pickle
import traceback

import pytest

from ddp_launcher.errors import JobError
from ddp_launcher.rank.metrics.pruning import JobPruned
from ddp_launcher.rank.task.exceptions import describe_exception, own_error
from ddp_launcher.rank.task.values import describe_value

pytestmark = pytest.mark.matrix


class Broken(Exception):
    def __repr__(self):
        raise SystemExit(1)

    __str__ = __repr__


class Surrogate:
    def __repr__(self):
        return "a\udc80"


class NoAttributes(Exception):
    def __getattr__(self, name):
        raise RuntimeError(name)


class Unpicklable:
    def __reduce__(self):
        raise NoAttributes


def can_python_print(error):
    """Later versions of Python cope with an exception whose attributes raise."""
    try:
        return bool(traceback.format_exception_only(error))
    except RuntimeError:
        return False


def holding_itself():
    value = []
    value.append(value)
    return value


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 0)


def test_plain_data_is_kept_exactly():
    value = {"loss": 0.1, "count": 2**70, "name": "é", "more": [None, True]}
    assert json.loads(describe_value(value, None).json) == value


@pytest.mark.parametrize(
    "value, plain",
    [
        pytest.param(10**400, math.inf, id="beyond a float"),
        pytest.param({"loss": -(10**5000)}, {"loss": -math.inf}, id="beyond int's str"),
        pytest.param({"a\udc80": "b\udc80"}, {"a\\udc80": "b\\udc80"}, id="surrogates"),
        pytest.param([Surrogate(), Broken()], ["a\\udc80", "<Broken>"], id="reprs"),
        pytest.param({Broken(): 1}, None, id="a key without str"),
        pytest.param(list(range(100_000)), None, id="long"),
    ],
)
def test_a_troublesome_value(value, plain):
    described = describe_value(value, None)
    assert described.json is None
    assert json.loads(described.plain or "null") == plain
    assert 0 < len(described.text.encode()) < 1100
    assert type(pickle.loads(described.pickled)) is type(value)


@pytest.mark.parametrize("value", [holding_itself(), nested(100)], ids=["recursive", "deep"])
def test_json_stays_shallow(value):
    described = describe_value(value, None)
    assert described.json is None
    assert described.plain.startswith("[" * 20 + '"')


@pytest.mark.parametrize("make", [Unpicklable, lambda: nested(300_000)], ids=["reduce", "depth"])
def test_a_value_that_cannot_be_pickled_fails_its_job(make):
    with pytest.raises(JobError, match="cannot be pickled"):
        describe_value(make(), None)


@pytest.mark.parametrize(
    "make, summary, is_pickled",
    [
        (lambda: ValueError("a\udc80\nmore"), "raised ValueError: a\\udc80", True),
        (lambda: ValueError("x" * 10**6), "raised ValueError: " + "x" * 500, False),
        (Broken, "raised Broken", False),
        (lambda: SystemExit(Broken()), "raised SystemExit", False),
        (lambda: NoAttributes("why"), "raised NoAttributes: why", can_python_print(NoAttributes())),
        (lambda: NameError("why", name=[]), "raised NameError: why", True),
    ],
    ids=["surrogate", "huge", "str", "exit code", "getattr", "name"],
)
def test_a_troublesome_exception(make, summary, is_pickled):
    try:
        raise make()
    except BaseException as error:
        raised = describe_exception(error, 0, None)
    assert (raised.summary, raised.pickled is not None) == (summary, is_pickled)
    assert b"raise make()" in raised.traceback.encode()
    assert len(raised.traceback) < 101_000


def test_a_failed_save_is_found_among_the_errors_that_follow_from_pruning():
    def chain(*errors):
        for earlier, later in itertools.pairwise(errors):
            later.__context__ = earlier
        return errors[-1]

    failed_save, lost_peer = OSError("no space"), RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
    assert own_error(chain(JobPruned(), failed_save, lost_peer)) is failed_save
    assert own_error(chain(KeyError("handled before"), JobPruned(), lost_peer)) is None
    assert own_error(chain(lost_peer, lost_peer)) is None
