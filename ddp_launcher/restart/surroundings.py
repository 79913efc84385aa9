"""What a sweep depends on besides its command: variables, and an engine such as mpirun.

A run notes these in its `SweepInfo`. `hydra-ddp resume` sets the variables again, and refuses where the jobs that are
left would run differently from those that are done.
"""

import contextlib
import hashlib
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ddp_launcher.backends.peers import engines
from ddp_launcher.errors import LauncherError
from ddp_launcher.store.concealing import concealer
from ddp_launcher.store.sweep_info import SweepInfo

# The values of these are saved, unless they may hold credentials.
_FOR_ANY_HOST = re.compile(r"PYTHON(PATH|HASHSEED)|OMP_NUM_THREADS|RAY_ADDRESS|PET_(NPROC_PER_NODE|MAX_RESTARTS)")
# These choose one machine's devices or its place among the nodes. An engine or a scheduler sets them anew.
_FOR_ONE_HOST = re.compile(r"(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_DEVICE_ORDER|PET_.*")
_WITH_CREDENTIALS = re.compile(r"RAY_ADDRESS=.*[@?].*|PET_RDZV_CONF=.*", re.DOTALL)  # as in ray://host?token=...


@dataclass(frozen=True)
class Engine:
    """What has started this launcher among others, or has granted its machine."""

    description: str
    has_tasks: bool  # it has started several launchers


def note_surroundings(info: SweepInfo, environ: Mapping[str, str], engine: Engine | None) -> SweepInfo:
    saved = {
        name: text
        for name, text in environ.items()
        if (_FOR_ANY_HOST.fullmatch(name) or (_FOR_ONE_HOST.fullmatch(name) and not engine))
        and not _WITH_CREDENTIALS.fullmatch(f"{name}={text}")
    }
    info = replace(info, engine=engine.description, is_one_of_tasks=engine.has_tasks) if engine else info
    return replace(info, host=socket.gethostname(), variables=saved)


def digest_variables(environ: Mapping[str, str], salt: str, names: Iterable[str]) -> dict[str, str | None]:
    """A value itself may be a secret."""
    values = {name: concealer(salt)(name, environ.get(name)) for name in sorted(names)}
    return {name: None if text is None else _digest(salt + text) for name, text in values.items()}


def find_engine(environ: Mapping[str, str], from_shell: bool) -> Engine | None:
    with contextlib.suppress(LauncherError):  # the launcher's own plan reports variables that make no sense
        if (task := engines.detect_task(environ, from_shell)) and task.size > 1:
            return Engine(f"{task.engine} with {task.size} tasks", has_tasks=True)
    allocation = engines.describe_allocation(environ)
    return Engine(allocation, has_tasks=False) if allocation else None


def variables_to_restore(info: SweepInfo, environ: Mapping[str, str], engine: Engine | None) -> dict[str, str]:
    """A variable that is set now keeps its value."""
    is_same_place = info.host == socket.gethostname() and not engine
    return {
        name: text
        for name, text in info.variables.items()
        if name not in environ and (is_same_place or _FOR_ANY_HOST.fullmatch(name))
    }


def changed_variables(info: SweepInfo, environ: Mapping[str, str]) -> list[str]:
    """Of those that the config reads. With another value, every job would have another config, and would run again."""
    now = digest_variables(environ, info.salt, info.variable_digests)
    return [name for name, digest in info.variable_digests.items() if now[name] != digest]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]
