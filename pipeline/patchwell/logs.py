"""The library's warnings, and other libraries' logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from patchwell.wording import printable

LOGGER = logging.getLogger("patchwell")


def warn(message: str) -> None:
    LOGGER.warning(printable(message))


@contextmanager
def muted(name: str) -> Iterator[None]:
    """Each use has a filter of its own, so threads can overlap."""

    def mute(_: logging.LogRecord) -> bool:
        return False

    logging.getLogger(name).addFilter(mute)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(mute)
