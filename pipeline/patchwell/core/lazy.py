"""What is put off: cached properties, optional dependencies and garbage collection."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    lazy_property = functools.cached_property
else:

    class lazy_property(functools.cached_property):  # noqa: N801
        """A cached property without Python 3.11's lock, which hangs a child forked while another thread holds it."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))


class MissingExtraError(Exception):
    """An optional dependency isn't installed. The message is the cause alone; the caller adds the file's name."""


def import_extra(module: str, extra: str) -> Any:
    """Import a module that comes with one of Patchwell's extras. Raises `MissingExtraError`."""
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtraError(f"it needs {module}: pip install 'patchwell[{extra}]'") from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off garbage collection in the whole process. The first thread to leave turns it back on for all."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
