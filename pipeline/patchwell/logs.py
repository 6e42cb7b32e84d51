"""The library's warnings."""

import logging

from patchwell.wording import printable

LOGGER = logging.getLogger("patchwell")


def warn(message: str) -> None:
    LOGGER.warning(printable(message))
