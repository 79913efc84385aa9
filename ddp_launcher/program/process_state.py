"""Carrying the seeds and settings that the code under the `__main__` guard made from the launcher to the ranks.

The launcher is loaded only when the script enters Hydra, so it sees what the top level and the guard did together.
A rank runs the top level again, perhaps with a seed of its own. So the rank takes a value from the launcher if its
top level has left that setting alone, or if the guard's code names the function or attribute that sets it.
"""

import contextlib
import dis
import functools
import inspect
import marshal
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.process_settings import SETTINGS, Setting
from ddp_launcher.program.own_code import is_library
from ddp_launcher.protocol.program import Script, SettingValue

# The module is not imported, this version of it lacks the setting, or torch refuses a mix of its two precision APIs.
_UNREADABLE = (KeyError, AttributeError, RuntimeError)


def capture(script: Script | None, task: Callable[..., Any]) -> dict[str, SettingValue]:
    # The guard may name the task, as in `hydra.main()(train)()`, but none of the task's code has run here.
    skipped = {code} if (code := getattr(inspect.unwrap(task), "__code__", None)) else set()
    namespace = vars(sys.modules["__main__"])
    named = set(_named_by(marshal.loads(script.guard_code), namespace, skipped)) if script else set()
    values = {}
    for setting in SETTINGS:
        with contextlib.suppress(*_UNREADABLE):
            owner, name = setting.locate()
            is_named = (id(getattr(owner, name)) if setting.read else name) in named
            value = setting.get(is_named)
            if value is not None and (is_named or value != setting.default):
                values[_key(setting)] = SettingValue(value, is_named)
    return values


def restore(values: dict[str, SettingValue]) -> None:
    """Call it after the script's top level. A module that is not imported yet gets its settings when it is."""

    def restore_module(name: str, _: ModuleType) -> None:
        for setting in SETTINGS:
            if setting.module == name and (wanted := values.get(_key(setting))):
                own = setting.default
                with contextlib.suppress(*_UNREADABLE):
                    own = setting.get()
                if own != wanted.value and (wanted.is_named_by_guard or own == setting.default):
                    setting.set(wanted.value)

    for name in {setting.module for setting in SETTINGS if _key(setting) in values}:
        after_import(name, functools.partial(restore_module, name))


def _key(setting: Setting) -> str:
    return f"{setting.module}.{setting.name}"


def _named_by(code: CodeType, namespace: dict[str, Any], seen: set[CodeType]) -> Iterator[int | str]:
    """The ids of the objects that code names, such as `np.random.seed`, and the attributes that it assigns to."""
    seen.add(code)
    value: Any = None
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR":
            yield step.argval
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            value = inspect.getattr_static(value, step.argval, None)
        elif step.opname.startswith("LOAD_") and step.opname != "LOAD_CONST" and isinstance(step.argval, str):
            # A local name may be a module that the function has imported.
            value = namespace.get(step.argval, sys.modules.get("numpy" if step.argval == "np" else step.argval))
        else:
            continue
        yield id(value)
        if type(value) is FunctionType and value.__code__ not in seen and _is_followed(value):
            yield from _named_by(value.__code__, value.__globals__, seen)


def _is_followed(function: FunctionType) -> bool:
    """The user's own functions, and helpers such as `seed_everything`."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return "seed" in function.__name__ or bool(module and (module.__name__ == "__main__" or not is_library(module)))
