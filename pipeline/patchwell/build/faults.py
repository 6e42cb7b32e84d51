"""Reporting every bad input of a run at once."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from patchwell.errors import SourceError
from patchwell.sources.header import UnreadableError
from patchwell.sources.opening import Fault
from patchwell.sources.source import Source

_MOST_SHOWN = 1000


def distinct_messages(faults: Iterable[Fault]) -> list[str]:
    """The rows of a bad stack each have a fault, and share its message."""
    return list(dict.fromkeys(fault.message for fault in faults))


def one_error(faults: Iterable[Fault], can_skip: bool) -> SourceError:
    messages = distinct_messages(faults)
    if len(messages) == 1:
        return SourceError(messages[0])
    mend = "`exclude` leaves files out" + (", and on_error=skip publishes the rest" if can_skip else "")
    more = [f"and {len(messages) - _MOST_SHOWN:,} more"] if len(messages) > _MOST_SHOWN else []
    return SourceError(
        "\n  ".join([f"{len(messages):,} inputs can't be used ({mend}):", *messages[:_MOST_SHOWN], *more])
    )


@contextmanager
def along_with(faults: Sequence[Fault], notes: Sequence[str] = ()) -> Iterator[None]:
    """An error that ends the run may only follow from the bad files so far or from how others were read."""
    try:
        yield
    except SourceError as error:
        message = "\n  Note: ".join([str(error), *notes])
        raise one_error([*faults, Fault("", message)], can_skip=False) from error.__cause__


@contextmanager
def blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        raise source.fault(str(error)) from None
