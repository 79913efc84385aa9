"""Importing libraries, and finding those that must be imported in the rank instead."""

import contextlib
import ctypes
import importlib
import os
import pickle
import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from ddp_launcher.node.fork_server import fixed_ranks
from ddp_launcher.node.fork_server.dependencies import Dependencies
from ddp_launcher.node.fork_server.environ_watch import watching_environ
from ddp_launcher.node.fork_server.rehearsal import rehearse, skip_operator_teardown
from ddp_launcher.program.libraries import is_known
from ddp_launcher.protocol.fork_server import Preload, Preloaded
from ddp_launcher.system.import_hook import is_only_a_search
from ddp_launcher.system.patching import replaced
from ddp_launcher.system.process import flush_c_streams


class _Unsafe(BaseException):
    """Ends an import before it does harm. Not an Exception, which libraries catch around optional imports."""


class Preloader:
    def __init__(self, orders: Preload, dependencies: Dependencies) -> None:
        self._orders, self._per_rank = orders.libraries, orders.per_rank
        self._is_final, self._dependencies = orders.is_final, dependencies
        self._at_start = set(sys.modules)
        self._report = Preloaded(unsafe={}, failed={})
        self._not_yet_loaded = set(orders.libraries.excluded - sys.modules.keys())
        self._threads = 1
        self._is_importing = True  # a module may keep one of the guards under a name of its own
        self._cuda_initialised = False
        self._patches = contextlib.ExitStack()

    def run(self, next_orders: Callable[[], Preload]) -> Preloaded:
        with self._patches:
            self._patches.enter_context(watching_environ(self._dependencies.note_write, self._on_read, self._on_walk))
            sys.meta_path.insert(0, self)
            self._patches.callback(sys.meta_path.remove, self)
            self._guard_ctypes()
            self._guard_process_state()
            self._find_unseeded_generators()
            self._import_ordered()
            while not self._is_final:
                self._take_further(next_orders())
            self._report.unsafe.update(dict.fromkeys(fixed_ranks.changed_packages(), "fixes its rank at import"))
        self._is_importing = False
        skip_operator_teardown()
        # Or every rank would print it again.
        sys.stdout.flush()
        flush_c_streams()
        return self._report

    def _take_further(self, orders: Preload) -> None:
        self._orders, self._is_final = orders.libraries, orders.is_final
        self._not_yet_loaded = set(self._orders.excluded - sys.modules.keys())
        for name in self._orders.excluded & sys.modules.keys() - self._at_start:
            self._report.unsafe.setdefault(name, "is the app's own")
        self._import_ordered()

    def _import_ordered(self) -> None:
        self._import_all(self._orders.modules)
        if self._is_final or self._orders.late:
            rehearse()
            with self._dependencies.late_imports():
                self._import_all(self._orders.late)

    def _import_all(self, names: list[str]) -> None:
        for name in _with_parents(names):
            if name not in sys.modules and not self._is_excluded(name):
                self._import(name)

    def _import(self, name: str) -> None:
        if is_known(name):
            self._import_known(name)
            return
        generators, files = _generator_states(), _open_files()
        with self._dependencies.unknown_import():
            self._import_known(name)
        if not generators.items() <= _generator_states().items():
            self._report.unsafe.setdefault(name, "seeds or draws from a global generator at import")
        if _open_files() - files:
            self._report.unsafe.setdefault(name, "opens a file or socket at import")

    def _import_known(self, name: str) -> None:
        try:
            importlib.import_module(name)
        except _Unsafe:
            pass
        except (Exception, SystemExit) as error:
            self._report.failed[name] = f"{type(error).__name__}: {error}"
            if any(each.startswith(name + ".") for each in sys.modules):
                self._report.unsafe.setdefault(name, "failed half way through its import")
        # In case `find_spec` took an import for a search.
        if loaded := [each for each in self._not_yet_loaded if each in sys.modules]:
            self._not_yet_loaded -= set(loaded)
            self._report.unsafe.setdefault(name, f"imports {loaded[0]}")
        if self._started_thread():
            self._report.unsafe.setdefault(name, "starts a thread at import")
        if not self._cuda_initialised and _cuda_is_initialised():
            self._cuda_initialised = True
            self._report.unsafe.setdefault(name, "initialises CUDA at import")

    def _is_excluded(self, name: str) -> bool:
        return any(
            parent in self._orders.excluded or parent in self._report.unsafe or parent in self._report.failed
            for parent in _with_parents([name])
        )

    def _abort(self, reason: str) -> NoReturn:
        """Every module that is being imported at this moment is left to the ranks."""
        for frame, _ in traceback.walk_stack(None):
            name = frame.f_globals.get("__name__", "__main__")
            if frame.f_code.co_name == "<module>" and name != "__main__" and name in sys.modules:
                self._report.unsafe.setdefault(name, reason)
        raise _Unsafe

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """We are first on sys.meta_path."""
        if name in self._orders.excluded or name in self._report.unsafe:
            if not is_only_a_search():
                self._abort(f"imports {name}")
        elif name == "torch.cuda":
            self._guard_torch()

    def _on_read(self, name: str) -> None:
        if name in self._per_rank and not fixed_ranks.is_one_reading():
            self._abort(f"reads {name} at import")
        self._dependencies.note_read(name)

    def _on_walk(self) -> None:
        if _is_unknown_importing():
            self._abort("reads the whole environment at import")
        self._dependencies.note_walk()

    def _guard_process_state(self) -> None:
        """What an import takes from these would be the same in all ranks."""

        def guard(owner: object, name: str, reason: str) -> None:
            plain = getattr(owner, name)

            def guarded(*args: Any, **kwargs: Any) -> Any:
                if self._is_importing and _is_unknown_importing():
                    self._abort(reason)
                return plain(*args, **kwargs)

            self._replace(owner, name, guarded)

        guard(os, "getpid", "reads its process id or makes a temporary file at import")
        guard(os, "urandom", "draws random bytes at import")
        guard(random.SystemRandom, "getrandbits", "draws random numbers at import")
        guard(random.SystemRandom, "randbytes", "draws random bytes at import")

    def _replace(self, owner: object, name: str, replacement: object) -> None:
        self._patches.enter_context(replaced(owner, name, replacement))

    def _find_unseeded_generators(self) -> None:
        """A library's own unseeded `random.Random` would give every rank the same numbers."""
        seed = random.Random.seed

        def noting(generator: random.Random, a: Any = None, version: int = 2) -> None:
            unseeded = self._dependencies.unseeded
            unseeded.add(generator) if a is None else unseeded.discard(generator)
            seed(generator, a, version)

        self._replace(random.Random, "seed", noting)

    def _guard_torch(self) -> None:
        """All of torch.cuda reaches the driver through these two, which a CPU build lacks."""
        for name in ("_cuda_getDeviceCount", "_cuda_init"):
            if hasattr(sys.modules.get("torch._C"), name):
                self._replace(sys.modules["torch._C"], name, lambda: self._abort("uses CUDA at import"))

    def _guard_ctypes(self) -> None:
        look_up = ctypes.CDLL.__getitem__

        def guarded(library: ctypes.CDLL, symbol: str) -> Any:
            if symbol == "cuInit":
                self._abort("uses CUDA at import")
            return look_up(library, symbol)

        self._replace(ctypes.CDLL, "__getitem__", guarded)

    def _started_thread(self) -> bool:
        if _count_threads() <= self._threads:
            return False
        # BLAS libraries end their pool at a fork and start it again when needed; those threads are harmless.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            if (child := os.fork()) == 0:
                os._exit(0)
        os.waitpid(child, 0)
        before, self._threads = self._threads, _count_threads()
        return self._threads > before


def _with_parents(names: list[str]) -> Iterator[str]:
    for name in names:
        parts = name.split(".")
        for length in range(1, len(parts) + 1):
            yield ".".join(parts[:length])


def _is_unknown_importing() -> bool:
    """Whether an import is under way that no known library has asked for."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "<module>")
    names = [name for frame in frames if (name := frame.f_globals.get("__name__", "__main__")) != "__main__"]
    return bool(names) and not any(map(is_known, names))


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy_random.get_state())
    if torch := sys.modules.get("torch"):
        states["torch"] = tuple(torch.get_rng_state().tolist())
    return states


def _open_files() -> set[str]:
    return {fd for fd in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{fd}")}


def _count_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            # pyarrow's allocator has a thread, and mends itself after a fork.
            count += not (task / "comm").read_bytes().startswith(b"jemalloc_bg")
    return count


def _cuda_is_initialised() -> bool:
    """Catches what the guards cannot stop: compiled code that calls the driver itself."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False
