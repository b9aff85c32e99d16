"""The exception that a user's mistake raises."""

from importlib import import_module


class UserError(ValueError):
    """Names the cause and the cure. The commands print it without a traceback."""


class Diverged(UserError):
    """Training met a number that is not finite. A sweep goes on to its next run."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_library(module: str, package: str, feature: str) -> None:
    """A library that only one feature uses is imported there. This finds a missing one before the long work."""
    try:
        import_module(module)
    except ImportError as error:
        raise UserError(f"{feature} needs {package} ({error}). Run: pip install {package}") from error
