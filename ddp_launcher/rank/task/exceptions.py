"""An exception in the forms that the launcher can show, however broken the exception itself is."""

import contextlib
import os
import pickle
import traceback
from types import TracebackType

from ddp_launcher.compat.hydra import hydra_state
from ddp_launcher.compat.torch.errors import is_lost_peer
from ddp_launcher.errors import JobError
from ddp_launcher.program import pickling
from ddp_launcher.protocol.node import Raised
from ddp_launcher.protocol.program import Script
from ddp_launcher.rank import cautions
from ddp_launcher.rank.metrics.pruning import is_trial_pruned
from ddp_launcher.rank.task.values import printable

_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_SUMMARY, _LONGEST_TRACEBACK = 2000, 100_000


def describe_exception(error: BaseException, rank: int, script: Script | None) -> Raised:
    frames = _users_frames(error)
    return Raised(
        rank,
        printable(_summary(error), _LONGEST_SUMMARY),
        printable(_format_traceback(error, frames), _LONGEST_TRACEBACK),
        _pickle(error, script),
        hint=_hint(error, script),
        frames=hydra_state.pack_traceback(frames),
        is_consequence=own_error(error) is None,
    )


def own_error(error: BaseException | None) -> BaseException | None:
    """The latest error in this chain that does not just follow from a stop, as an exit or a lost peer's error does."""
    seen = set()
    while isinstance(error, Exception) and not is_trial_pruned(error) and id(error) not in seen:
        if not is_lost_peer(error):
            return error
        seen.add(id(error))
        error = error.__context__
    return None


def _users_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_next and _is_ours(frames):
        frames = frames.tb_next
    return frames


def _is_ours(frames: TracebackType) -> bool:
    return frames.tb_frame.f_code.co_filename.startswith(_OUR_FOLDER)


def _format_traceback(error: BaseException, frames: TracebackType | None) -> str:
    if frames is None or (isinstance(error, JobError) and _is_ours(frames)):
        return ""  # our own message says it all
    try:
        return "".join(traceback.format_exception(type(error), error, frames))
    except BaseException:
        return "".join(["Traceback (most recent call last):\n", *traceback.format_tb(frames)])


def _summary(error: BaseException) -> str:
    name = type(error).__name__
    with contextlib.suppress(BaseException):  # `__str__` and `__repr__` are the user's code
        if isinstance(error, SystemExit):
            return f"called sys.exit({error.code!r})"
        if isinstance(error, JobError):
            return f"failed: {error}"
        lines = str(error).strip().split("\n")
        # `mp.spawn` puts its child's traceback into the message, and that ends with the cause.
        if message := lines[-1] if name == "ProcessRaisedException" else lines[0]:
            return f"raised {name}: {message[:500]}"
    return f"raised {name}"


def _hint(error: BaseException, script: Script | None) -> str:
    if isinstance(error, NameError) and script and isinstance(error.name, str) and error.name in script.launcher_only:
        return f"The script binds {error.name} under its `__main__` guard, which ranks do not run. {cautions.CURE}"
    return ""


def _pickle(error: BaseException, script: Script | None) -> bytes | None:
    """None unless the launcher can load the exception and print it."""
    if not isinstance(error, Exception):  # SystemExit and its kind would end the launcher, not the job
        return None
    with contextlib.suppress(BaseException):
        hydra_state.detach_job_return(error)
        pickled = pickling.dumps(error, script)
        copy = pickle.loads(pickled)
        if str(copy) == str(error) and len("".join(traceback.format_exception_only(copy))) < _LONGEST_TRACEBACK:
            return pickled
    return None
