"""Pickling between a launcher and its ranks, which both have the user's script as `__main__`.

cloudpickle copies whatever a script defines, together with the globals that it uses. Ranks must get their own
classes and their own globals instead, which they built under the job's environment.
"""

import functools
import importlib
import inspect
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import cloudpickle

from ddp_launcher.protocol.program import Script

_FUNCTION_STATE = (
    "__name__",
    "__qualname__",
    "__module__",
    "__doc__",
    "__defaults__",
    "__kwdefaults__",
    "__dict__",
)


def dumps(obj: object, script: Script | None) -> bytes:
    file = io.BytesIO()
    _Pickler(file, script).dump(obj)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, script: Script | None) -> None:
        super().__init__(file, protocol=pickle.HIGHEST_PROTOCOL)
        self._script = script

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType):
            chain = self._wrappers_under_name(obj)
            if chain and chain[0] is obj:
                return NotImplemented  # pickle's own way: by name
            for depth, wrapped in enumerate(chain):
                if wrapped is obj:  # the task, under @hydra.main
                    return _unwrap, (obj.__module__, obj.__qualname__, depth)
            if isinstance(obj, FunctionType) and self._has_shared_globals(obj):
                return self._reduce_function(obj)
        elif (torch := sys.modules.get("torch")) and isinstance(obj, torch.Tensor) and obj.is_cuda:
            # Unpickling a CUDA tensor would initialise CUDA in the launcher, on another job's device.
            return obj.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(obj)

    def _is_shared(self, module: str | None) -> bool:
        """Whether the other process has this module too."""
        if module == "__main__":
            return self._script is not None
        return module is not None and module in sys.modules and _is_importable(module.partition(".")[0])

    def _launcher_only(self, module: str) -> frozenset[str]:
        return self._script.launcher_only if self._script and module == "__main__" else frozenset()

    def _wrappers_under_name(self, obj: type | FunctionType) -> list[Any]:
        """The object that the other process finds under this name, then the one that it wraps, and so on."""
        module = getattr(obj, "__module__", "")
        if not self._is_shared(module) or obj.__qualname__.partition(".")[0] in self._launcher_only(module):
            return []
        try:
            chain = [_unwrap(module, obj.__qualname__, 0)]
        except AttributeError:
            return []
        while chain[-1] is not obj and hasattr(chain[-1], "__wrapped__") and len(chain) < 100:
            chain.append(chain[-1].__wrapped__)
        return chain

    def _has_shared_globals(self, function: FunctionType) -> bool:
        module = function.__globals__.get("__name__", "")
        return self._is_shared(module) and vars(sys.modules[module]) is function.__globals__

    def _reduce_function(self, function: FunctionType) -> Any:
        namespace = function.__globals__
        module = namespace["__name__"]
        missing = self._launcher_only(module).intersection(_names_in(function.__code__), namespace)
        state = (
            {name: getattr(function, name) for name in _FUNCTION_STATE},
            function.__closure__ or (),
            {name: namespace[name] for name in missing},
        )
        return _new_function, (marshal.dumps(function.__code__), module), state, None, None, _fill_function


@functools.cache
def _is_importable(package: str) -> bool:
    return any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if inspect.iscode(constant):
            yield from _names_in(constant)


def _unwrap(module: str, qualname: str, depth: int) -> Any:
    attributes = qualname.split(".") + ["__wrapped__"] * depth
    return functools.reduce(getattr, attributes, importlib.import_module(module))


def _new_function(marshalled: bytes, module: str) -> FunctionType:
    code = marshal.loads(marshalled)  # cloudpickle would drop its file name, which tracebacks need
    cells = tuple(CellType() for _ in code.co_freevars)
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], Any, dict[str, Any]]) -> None:
    attributes, cells, missing_globals = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for own, sent in zip(function.__closure__ or (), cells, strict=True):
        if sent != CellType():  # not empty
            own.cell_contents = sent.cell_contents
    function.__globals__.update(missing_globals)
