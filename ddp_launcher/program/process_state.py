"""Carrying the seeds and settings that the code under the `__main__` guard made from the launcher to the ranks.

Hydra loads the launcher only when the script calls its task, so we see what the top level and the guard did together.
A rank runs the top level again. If that leaves a setting alone, the rank takes the launcher's value. If it sets another
value, then either the guard has replaced it or it is this rank's own, and only the user knows which.
"""

import contextlib
import functools
from types import ModuleType

from ddp_launcher.compat.import_hook import after_import
from ddp_launcher.compat.process_settings import SETTINGS, Setting
from ddp_launcher.errors import JobError

# The module is not imported, this version of it lacks the setting, or torch refuses a mix of its two precision APIs.
_UNREADABLE = (KeyError, AttributeError, RuntimeError)


def capture() -> dict[str, object]:
    values = {}
    for setting in SETTINGS:
        with contextlib.suppress(*_UNREADABLE):
            if (value := setting.get()) is not None:
                values[setting.full_name] = value
    return values


def restore(values: dict[str, object]) -> None:
    """Call it after the script's top level. A module that is not imported yet gets its settings when it is."""

    def restore_module(name: str, _: ModuleType) -> None:
        settings = [setting for setting in SETTINGS if setting.module == name and setting.full_name in values]
        for setting in settings:  # all checks come first, since setting one value may change another
            if _value_here(setting) not in (setting.default, values[setting.full_name]):
                raise JobError(
                    f"{setting.full_name} is not the same after the script's top level here as at the call of the task "
                    "in the launcher. Either it depends on the rank, or code that only the launcher runs has changed "
                    "it. Set hydra.launcher.run_in_ranks=script, so that each rank runs that code too."
                )
        for setting in settings:
            if _value_here(setting) != values[setting.full_name]:
                setting.set(values[setting.full_name])

    for name in dict.fromkeys(setting.module for setting in SETTINGS if setting.full_name in values):
        after_import(name, functools.partial(restore_module, name))


def _value_here(setting: Setting) -> object:
    try:
        return setting.get()
    except _UNREADABLE:
        return setting.default
