"""Telling installed libraries from the user's own code."""

import sys
from types import ModuleType

# Libraries even when they are installed from a checkout.
CORE = frozenset({"ddp_launcher", "hydra", "omegaconf", "torch"})


def is_library(module: ModuleType) -> bool:
    try:
        # Not by attribute: that would wake a lazy module.
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return True
    location = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    package = str(namespace.get("__name__")).partition(".")[0]
    if not isinstance(location, str) or package in CORE:
        return True
    if package in sys.stdlib_module_names or package.startswith("_sysconfigdata"):
        return location.startswith((sys.base_prefix, sys.base_exec_prefix))
    return "/site-packages/" in location or "/dist-packages/" in location
