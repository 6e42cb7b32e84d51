"""Libraries that only some users need."""

from importlib import import_module
from typing import Any


class MissingExtraError(Exception):
    """The message is the cause alone; the caller adds the file's name."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtraError(f"it needs {module}: pip install 'patchwell[{extra}]'") from None
