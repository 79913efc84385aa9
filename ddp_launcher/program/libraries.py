"""Choosing what a fork server imports."""

import importlib.util
import inspect
import sys

from hydra.types import TaskFunction

from ddp_launcher.errors import LauncherError
from ddp_launcher.program.own_code import CORE, is_library
from ddp_launcher.protocol import Libraries

# What is imported only when a model is wrapped, an optimiser steps or a group forms.
_TORCH_LATE = ("torch._dynamo", "torch.profiler._cupti_monitor", "ddp_launcher.torch_adapter.tcp_store")
# Known to fix their rank at import. A fork server finds others by itself, at the cost of starting again.
_RANK_AT_IMPORT = ("lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics")
_LAUNCHER_ONLY = ("__main__", "__mp_main__", "optuna")
_OUR_PLUGIN = "hydra_plugins.hydra_ddp_launcher"


def choose_libraries(preload: tuple[str, ...], app_modules: list[str], task: TaskFunction) -> Libraries:
    requested = [name for name in preload if name != "auto"]
    for name in requested:
        if _package(name) not in sys.modules and importlib.util.find_spec(_package(name)) is None:
            raise LauncherError(f"hydra.launcher.preload names {name}, which is not installed.")
    loaded = {name: module for name in app_modules if (module := sys.modules.get(name))}
    own = {name for name, module in loaded.items() if _is_top(name) and not is_library(module)}
    # The app itself may be installed, as one with a console entry point is.
    own.add(_package(getattr(inspect.unwrap(task), "__module__", None) or ""))
    own.add(_package(getattr(sys.modules["__main__"], "__package__", None) or ""))
    own -= {*CORE, *map(_package, requested), "functools", "hydra_plugins", _OUR_PLUGIN, *_LAUNCHER_ONLY}
    modules = requested
    if "auto" in preload:
        modules = [name for name in loaded if _ranks_may_need(name) and _has_own_spec(name)] + modules
    late = list(_TORCH_LATE) if "torch" in map(_package, modules) else []
    return Libraries(modules, late, frozenset({*own, *_RANK_AT_IMPORT}), frozenset(requested))


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_top(name: str) -> bool:
    """Each plugin in Hydra's namespace package is installed by itself."""
    return name.count(".") == (_package(name) == "hydra_plugins")


def _ranks_may_need(name: str) -> bool:
    # Ranks unpickle plugins' config classes. By Hydra's convention, a plugin's work is in its _modules.
    return _package(name) not in _LAUNCHER_ONLY and not (_package(name) == "hydra_plugins" and "._" in name)


def _has_own_spec(name: str) -> bool:
    """Aliases and generated modules cannot be imported by name; they come with whatever makes them."""
    spec = inspect.getattr_static(sys.modules[name], "__spec__", None)
    return getattr(spec, "name", None) == name and getattr(spec, "origin", None) is not None
