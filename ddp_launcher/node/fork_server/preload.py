"""Importing libraries in a fork server, and finding those that each rank must import itself."""

import contextlib
import ctypes
import importlib
import os
import pickle
import random
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ddp_launcher.compat import lightning
from ddp_launcher.compat.environ_watch import watching_environ
from ddp_launcher.compat.import_guards import ImportGuards
from ddp_launcher.compat.import_hook import is_only_a_search, modules_being_imported
from ddp_launcher.compat.torch import preloading
from ddp_launcher.node.fork_server.dependencies import Dependencies
from ddp_launcher.node.fork_server.forked import fill_caches
from ddp_launcher.program.libraries import is_known
from ddp_launcher.protocol.fork_server import Preloaded
from ddp_launcher.protocol.program import Libraries
from ddp_launcher.system.process import flush_c_streams, open_files


class _Unsafe(BaseException):
    """Ends an import before it does harm. Not an Exception, which libraries catch around optional imports."""


class Preloader:
    """From its construction until `finish`, it watches what imports do to this process."""

    def __init__(self, per_rank: frozenset[str]) -> None:
        self.dependencies = Dependencies(per_rank)
        self._per_rank = per_rank
        self._report = Preloaded(unsafe={}, failed={})
        self._excluded: frozenset[str] = frozenset()
        self._accounted_for = set(sys.modules)  # loaded modules that are not to be reported, even if excluded
        self._threads = 1
        self._has_cuda = False
        self._guards = ImportGuards()
        self._guards.enter_context(watching_environ(self.dependencies.note_write, self._on_read, self._on_walk))
        sys.meta_path.insert(0, self)
        self._guards.callback(sys.meta_path.remove, self)
        self._guards.before_cuda_by_ctypes(self._on_cuda)
        self._guards.before_per_process_calls(self._abort_if_unknown)
        self._guards.collect_unseeded(self.dependencies.unseeded)

    def load(self, libraries: Libraries) -> None:
        self._excluded = libraries.excluded
        for name in self._newly_loaded_excluded():  # imported early, before the app's own modules were known
            self._report.unsafe.setdefault(name, "is the app's own")
        self._import_all(libraries.modules)
        fill_caches()
        with self.dependencies.late_imports():
            self._import_all(libraries.late)
        for name in sorted(self.dependencies.read_late & libraries.set_later):
            if not self._is_left_out(compiler := libraries.late[0]):
                self._report.unsafe[compiler] = f"reads {name} at import, which your code sets"

    def finish(self) -> Preloaded:
        self._guards.close()
        self._report.unsafe.update(dict.fromkeys(lightning.unsupported_packages(), "fixes its rank at import"))
        preloading.skip_operator_teardown()
        sys.stdout.flush()  # or every rank would print the buffered text again
        flush_c_streams()
        return self._report

    def _import_all(self, names: list[str]) -> None:
        for name in _with_parents(names):
            if name in sys.modules or any(map(self._is_left_out, _with_parents([name]))):
                continue
            with contextlib.nullcontext() if is_known(name) else self._checking_side_effects(name):
                self._import(name)

    def _is_left_out(self, name: str) -> bool:
        return name in self._excluded or name in self._report.unsafe or name in self._report.failed

    @contextlib.contextmanager
    def _checking_side_effects(self, name: str) -> Iterator[None]:
        """The checks that are too slow for the thousands of modules in the known libraries."""
        generators, files = _generator_states(), open_files()
        with self.dependencies.unknown_import():
            yield
        if not generators.items() <= _generator_states().items():
            self._report.unsafe.setdefault(name, "seeds or draws from a global generator at import")
        if open_files() - files:
            self._report.unsafe.setdefault(name, "opens a file or socket at import")

    def _import(self, name: str) -> None:
        try:
            importlib.import_module(name)
        except _Unsafe:
            pass
        except (Exception, SystemExit) as error:
            self._report.failed[name] = f"{type(error).__name__}: {error}"
            if any(each.startswith(name + ".") for each in sys.modules):
                self._report.unsafe.setdefault(name, "failed half way through its import")
        for loaded in self._newly_loaded_excluded():  # our `find_spec` let it pass, taking it for a mere look-up
            self._report.unsafe.setdefault(name, f"imports {loaded}")
        if self._started_thread():
            self._report.unsafe.setdefault(name, "starts a thread at import")
        if not self._has_cuda and _cuda_is_initialised():
            self._has_cuda = True
            self._report.unsafe.setdefault(name, "initialises CUDA at import")

    def _newly_loaded_excluded(self) -> set[str]:
        loaded = {name for name in self._excluded if name in sys.modules} - self._accounted_for
        self._accounted_for |= loaded
        return loaded

    def _abort(self, reason: str) -> NoReturn:
        """Leave every module that is being imported at this moment to the ranks."""
        for name in modules_being_imported():
            if name in sys.modules:
                self._report.unsafe.setdefault(name, reason)
        raise _Unsafe

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python calls this for each import, since we are first on sys.meta_path."""
        if name in self._excluded or name in self._report.unsafe:
            if not is_only_a_search():
                self._abort(f"imports {name}")
        elif name == "torch.cuda":
            self._guards.before_cuda_by_torch(self._on_cuda)

    def _on_cuda(self) -> None:
        self._abort("uses CUDA at import")

    def _on_read(self, name: str) -> None:
        if name in self._per_rank and lightning.RANK_READERS.keys().isdisjoint(modules_being_imported()[:1]):
            self._abort(f"reads {name} at import")
        self.dependencies.note_read(name)

    def _on_walk(self) -> None:
        self._abort_if_unknown("reads the whole environment at import")
        self.dependencies.note_walk()

    def _abort_if_unknown(self, reason: str) -> None:
        """The known libraries, and what they import, do such things without harm."""
        if (names := modules_being_imported()) and not any(map(is_known, names)):
            self._abort(reason)

    def _started_thread(self) -> bool:
        if _count_threads() <= self._threads:
            return False
        # BLAS libraries end their threads at a fork and start them again when needed. So fork once, and count again.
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


def _generator_states() -> dict[str, object]:
    states: dict[str, object] = {"random": random.getstate()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy_random.get_state())
    if torch := sys.modules.get("torch"):
        states["torch"] = tuple(torch.get_rng_state().tolist())
    return states


def _count_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            # pyarrow's allocator has a background thread, and is safe to fork anyway.
            count += not (task / "comm").read_bytes().startswith(b"jemalloc_bg")
    return count


def _cuda_is_initialised() -> bool:
    """Catches what the guards cannot stop: compiled code that calls the driver itself."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False
