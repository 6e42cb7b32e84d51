"""The phrases that messages share, and the library's logger."""

import difflib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from patchwell.errors import printable


def one_line(text: str) -> str:
    """Escape line breaks and other control characters."""
    return printable(text).replace("\n", r"\n")


def shortened(line: str, most: int) -> str:
    """Cut the middle out of a long line, since a message starts with a path and ends with the cause."""
    if len(line) <= most:
        return line
    half = most // 2
    return f"{line[:half]}…{line[-half:]}"


def shown(value: object) -> str:
    """Write a caller's value for a message, however large or deeply nested it is."""
    try:
        return shortened(repr(value), 200)
    except (RecursionError, ValueError):  # Python also refuses to print an integer of thousands of digits.
        return f"<a huge {type(value).__name__}>"


def counted(count: int, noun: str) -> str:
    """Say "1 item" or "2,000 items"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def some(names: Sequence[str], most: int = 4) -> str:
    """List the first few names, so that a message stays short on a large dataset."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return one_line(", ".join(names[:most])) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt word, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def dimensions(shape: Iterable[float]) -> str:
    """Write a shape or a spacing as 64×128×128."""
    return "×".join(str(side) if isinstance(side, int) else f"{side:g}" for side in shape)


_DIGITS = re.compile("[0-9]+")


def natural_order(name: str) -> str:
    """A sort key that puts TS_2 before TS_10.

    The order decides class ids and which item a seed draws, so it can't change. That rules out natsort, which puts
    "éponge" before "zebra" and reads "²" as a number. The key is one string, since a tuple for each of a million items
    would be large.
    """

    def by_length(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"\1{chr(len(number) + 1)}{number}"

    return f"{_DIGITS.sub(by_length, name)}\0{name}"


_command_words: ContextVar[Mapping[str, str] | None] = ContextVar("command_words", default=None)


def as_typed(keyword: str) -> str:
    """Name an argument as the user would type it: as a keyword in Python, and as a flag in a command."""
    words = _command_words.get()
    if words is None:
        return f"`{keyword}`"
    return words.get(keyword, f"--{keyword.replace('_', '-')}")


@contextmanager
def in_command(**positional: str) -> Iterator[None]:
    """Have `as_typed` give flags. `positional` has the words for those keywords that the command has no flag for."""
    token = _command_words.set(positional)
    try:
        yield
    finally:
        _command_words.reset(token)


LOGGER = logging.getLogger("patchwell")


def warn(message: str) -> None:
    """Log a warning, with any control characters from users' files escaped."""
    LOGGER.warning(printable(message))


@contextmanager
def muted(name: str) -> Iterator[None]:
    """Silence another library's logger. Each use has a filter of its own, so threads can overlap."""

    def mute(_: logging.LogRecord) -> bool:
        return False

    logging.getLogger(name).addFilter(mute)
    try:
        yield
    finally:
        logging.getLogger(name).removeFilter(mute)
