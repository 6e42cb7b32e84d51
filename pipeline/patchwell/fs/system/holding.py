"""Waiting for a file that Windows won't replace or open, since another program holds it for a moment.

A reader holds a dataset's root for as long as one read takes, and a virus scanner or an indexer opens each new file.
"""

import time
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_PAUSE_SECONDS = 0.01


def patiently(call: Callable[[], Result], seconds: float) -> Result:
    """Repeat a call while it is denied, up to a time. Windows denies a held file as it does a forbidden one."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except PermissionError as error:
            if time.monotonic() >= deadline:
                cause = "another program has it open, or permission is denied"
                raise PermissionError(error.errno, cause, error.filename) from error
        time.sleep(_PAUSE_SECONDS)
