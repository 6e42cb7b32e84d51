"""Looking at many files, of which remote ones are mostly a wait for the server."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import TypeVar

from patchwell.sources.find import Found
from patchwell.urls import Url

Result = TypeVar("Result")

_THREADS = 8
_BATCH = 64


def look_at(files: Sequence[Found], look: Callable[[Found], Result]) -> Iterator[tuple[Found, Callable[[], Result]]]:
    """Each file in order, with a call that gives what `look` returns for it, or raises what that raises."""
    if len(files) < 2 or not isinstance(files[0].base, Url):
        yield from ((file, partial(look, file)) for file in files)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(files), _BATCH):
            # The context holds the listings.
            batch = files[first : first + _BATCH]
            yield from [(file, pool.submit(copy_context().run, look, file).result) for file in batch]
