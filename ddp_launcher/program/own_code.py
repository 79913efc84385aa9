"""Telling installed libraries from the user's own code."""

import functools
import os
import sys
from types import ModuleType

# Libraries even when they are installed from a checkout.
CORE = frozenset({"ddp_launcher", "hydra", "omegaconf", "torch"})
OUR_PLUGIN = "hydra_plugins.hydra_ddp_launcher"


def import_path() -> list[str]:
    """`sys.path` without the entries that Python ignores, such as a `Path`."""
    return [entry for entry in sys.path if isinstance(entry, str)]


def is_library(module: ModuleType) -> bool:
    package, location = locate(module)
    if location is None or package in CORE:
        return True
    if package in sys.stdlib_module_names or package.startswith("_sysconfigdata"):
        return is_in_python(os.path.dirname(location))
    # A namespace package, such as NVIDIA's `cuda`, has only its folder, and that may be a link into site-packages.
    return is_installed(location if os.path.isdir(location) else os.path.dirname(location))


def locate(module: ModuleType) -> tuple[str, str | None]:
    """The module's top-level package, and its file or, for a namespace package, its first folder."""
    try:
        # A normal attribute access would make a lazy module load itself.
        namespace = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return "", None
    location = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), None)
    return str(namespace.get("__name__")).partition(".")[0], location if isinstance(location, str) else None


def is_own_file(file: str) -> bool:
    """Takes the file name of a frame, which may also be `<frozen runpy>` or `<string>`."""
    if file.startswith("<"):
        return False
    core_folders = (os.path.dirname(locate(sys.modules[name])[1] or "") for name in CORE if name in sys.modules)
    return not file.startswith(tuple(folder + os.sep for folder in core_folders)) and is_own_folder(
        os.path.dirname(file)
    )


def is_own_folder(folder: str) -> bool:
    return not (is_installed(folder) or is_in_python(folder))


@functools.cache
def is_in_python(folder: str) -> bool:
    return (os.path.realpath(folder) + os.sep).startswith(os.path.realpath(os.path.dirname(os.__file__)) + os.sep)


@functools.cache
def is_installed(folder: str) -> bool:
    """Whether a folder is in site-packages, also through a symbolic link, or in a `pip install --target` folder."""
    if _is_in_site_packages(folder) or _is_in_site_packages(os.path.realpath(folder)):
        return True
    path = import_path()
    holding = [entry for entry in path if entry and (folder + os.sep).startswith(os.path.join(entry, ""))]
    root = max(holding, key=len, default=path[0])
    return root != path[0] and _has_distributions(root)


def _is_in_site_packages(folder: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(folder.split(os.sep))


@functools.cache
def _has_distributions(folder: str) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))  # `glob` would cost each rank 1 ms more
    except OSError:
        return False
