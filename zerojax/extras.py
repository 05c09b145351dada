"""Imports the packages that only zerojax's extras install."""

import importlib
from types import ModuleType

from zerojax.errors import ConfigError


def optional(module: str, extra: str) -> ModuleType:
    """The module, or a `ConfigError` that names the extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"This needs {module}. Install zerojax's `{extra}` extra.") from error
