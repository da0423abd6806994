"""The errors that the command line reports without a traceback."""

import importlib
from types import ModuleType

# What a library may raise when it is asked to build something from values that it cannot use.
BUILD_ERRORS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class UserError(Exception):
    """Something the user can put right. The message names the cause."""


def cannot_read(path: object, error: Exception) -> UserError:
    """The system's own errors repeat the path, so only their reason is given."""
    return UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.")


def import_extra(module: str, install: str) -> ModuleType:
    """Import an optional library, or say which command installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{module} cannot be imported ({error}). Install it with: {install}") from error
