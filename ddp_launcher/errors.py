"""Errors that Hydra prints without a traceback."""

from hydra.errors import CompactHydraException


class LauncherError(CompactHydraException):
    """Bad input, or something the launcher needs and cannot get."""


class JobError(CompactHydraException):
    """A job failed, and there is no exception of the user's to hand back."""
