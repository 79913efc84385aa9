"""Watching imports that other code makes."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Around = Callable[[ModuleType], contextlib.AbstractContextManager[None]]


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` now if the module is loaded, else as soon as it is."""

    @contextlib.contextmanager
    def then_act(module: ModuleType) -> Iterator[None]:
        yield
        action(module)

    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder([name], then_act))


@contextlib.contextmanager
def around_imports(names: Collection[str], around: _Around) -> Iterator[None]:
    """Within it, the top level of each of these modules runs in the context `around(module)`."""
    sys.meta_path.insert(0, finder := _Finder(names, around))
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


class _Finder:
    def __init__(self, names: Collection[str], around: _Around) -> None:
        self._names = names
        self._around = around
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._names or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:  # a folder without `__init__.py` has no loader
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_in_context(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                with self._around(module):
                    execute(module)

            loader.exec_module = execute_in_context
        return spec


def modules_being_imported() -> list[str]:
    """The modules whose top level is running, innermost first."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "<module>"]
    return [name for frame in frames if (name := frame.f_globals.get("__name__", "__main__")) != "__main__"]


def is_only_a_search() -> bool:
    """For a finder: whether the caller only asks `importlib.util.find_spec` if a module is installed."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "_find_and_load":
            return False
        if frame.f_code.co_name == "find_spec" and frame.f_globals.get("__name__") == "importlib.util":
            return True
    return True
