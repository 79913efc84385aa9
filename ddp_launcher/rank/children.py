"""Passing a rank's hooks on to the interpreters that `multiprocessing` starts. Forked children have them already."""

import functools
import pickle
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ddp_launcher.compat.torch.store_hooks import Place, StoreHooks
from ddp_launcher.program.sources import CapturedSources
from ddp_launcher.protocol.program import Sources
from ddp_launcher.system.import_hook import after_import
from ddp_launcher.system.private_names import require


@dataclass(frozen=True)
class Inheritance:
    place: Place
    sources: Sources

    def pass_on(self) -> None:
        after_import("multiprocessing.spawn", self._patch)

    def take(self) -> None:
        sys.meta_path.insert(0, finder := CapturedSources(self.sources))
        finder.serve_main_script()
        after_import("torch.distributed", StoreHooks(self.place).patch)
        self.pass_on()

    def _patch(self, spawn: ModuleType) -> None:
        require("Python", spawn, "get_preparation_data")
        prepare = spawn.get_preparation_data

        @functools.wraps(prepare)
        def with_hooks(name: str) -> dict[str, Any]:
            return {**prepare(name), "ddp_launcher": _TakenWhenUnpickled(pickle.dumps(self))}

        spawn.get_preparation_data = with_hooks  # type: ignore[attr-defined]


@dataclass(frozen=True)
class _TakenWhenUnpickled:
    """A child unpickles this first of all, before it has its parent's sys.path and before it imports the script."""

    inheritance: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        code = "import pickle, sys; sys.path[:] = path; pickle.loads(inheritance).take()"
        return exec, (code, {"path": sys.path, "inheritance": self.inheritance})
