"""The guard for another package's private name that we cannot do without."""

from ddp_launcher.errors import LauncherError


def require(package: str, owner: object, *names: str) -> None:
    """`package` is "Python", or a name that pip knows."""
    for name in names:
        if not hasattr(owner, name):
            raise unsupported(package, f"has no {getattr(owner, '__name__', type(owner).__name__)}.{name}")


def unsupported(package: str, difference: str) -> LauncherError:
    import importlib.metadata  # slow, and ranks import this module
    import platform

    version = platform.python_version() if package == "Python" else importlib.metadata.version(package)
    return LauncherError(
        f"hydra/launcher=ddp does not support {package} {version}, which {difference}. "
        f"Upgrade hydra-ddp-launcher, or use an earlier {package}."
    )
