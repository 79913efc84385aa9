"""Choosing what a fork server imports."""

import importlib.util
import inspect
import sys

from hydra.types import TaskFunction

from ddp_launcher.compat.torch.preloading import LATE_IMPORTS
from ddp_launcher.errors import LauncherError
from ddp_launcher.program.own_code import CORE, OUR_PLUGIN, is_library
from ddp_launcher.protocol.program import Libraries

# Slow to import, and known to do nothing at import that a rank must do for itself. Each rank imports any other
# library on its own, unless `preload` names it.
PRELOADED = frozenset(
    {"torch", "torchvision", "torchaudio", "numpy", "scipy", "sympy", "pandas", "pyarrow", "sklearn", "matplotlib"}
    | {"lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics", "PIL"}
    | {"transformers", "accelerate", "huggingface_hub", "tokenizers", "safetensors", "hydra_zen", "lightning_utilities"}
    | {"aiohttp", "fsspec", "networkx", "pydantic", "requests", "rich", "tqdm", "urllib3"}
)
# Every rank has imported these before its script starts.
_HYDRAS = frozenset({"hydra", "omegaconf", "antlr4", "yaml", "packaging", "cloudpickle", "ddp_launcher"})
# These patch only the libraries that are imported after them, so an app that uses one gets no preloading.
_COME_FIRST = ("comet_ml", "unsloth", "gevent", "eventlet", "ddtrace")
_LAUNCHER_ONLY = ("__main__", "__mp_main__", "optuna")


def choose_libraries(preload: tuple[str, ...], app_modules: list[str], task: TaskFunction) -> Libraries:
    requested = [name for name in preload if name != "auto"]
    for name in requested:
        if _package(name) not in sys.modules and importlib.util.find_spec(_package(name)) is None:
            raise LauncherError(f"hydra.launcher.preload names {name}, which is not installed.")
    loaded = {name: module for name in app_modules if (module := sys.modules.get(name))}
    own = {name for name, module in loaded.items() if _is_top(name) and not is_library(module)}
    # The app's package is its own code even in site-packages, where an app with a console entry point lives.
    own.add(_package(getattr(inspect.unwrap(task), "__module__", None) or ""))
    own.add(_package(getattr(sys.modules["__main__"], "__package__", None) or ""))
    own -= {*CORE, *_HYDRAS, *map(_package, requested), "functools", "hydra_plugins", OUR_PLUGIN, *_LAUNCHER_ONLY}
    modules = requested
    if "auto" in preload:
        modules = [name for name in loaded if _ranks_may_need(name) and _has_own_spec(name)] + modules
    late = list(LATE_IMPORTS) if "torch" in map(_package, modules) else []
    return Libraries(modules, late, frozenset(own), frozenset(requested))


def is_known(name: str) -> bool:
    """Whether a module is known to be safe in a fork server."""
    package = _package(name)
    return package in PRELOADED or package in _HYDRAS or package in sys.stdlib_module_names


def must_come_first(app_modules: list[str]) -> str | None:
    return next((name for name in _COME_FIRST if name in app_modules), None)


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_top(name: str) -> bool:
    """Whether this is a top-level package. Each plugin in `hydra_plugins` counts as one."""
    return name.count(".") == (_package(name) == "hydra_plugins")


def _ranks_may_need(name: str) -> bool:
    # Ranks unpickle plugins' config classes. By Hydra's convention, a plugin's work is in its _modules.
    if _package(name) == "hydra_plugins":
        return "._" not in name
    return is_known(name) and not name.startswith("ddp_launcher.")


def _has_own_spec(name: str) -> bool:
    """Aliases and generated modules cannot be imported by name; the module that creates them brings them in."""
    spec = inspect.getattr_static(sys.modules[name], "__spec__", None)
    return getattr(spec, "name", None) == name and getattr(spec, "origin", None) is not None
