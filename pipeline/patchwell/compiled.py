"""How hot loops are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL and cache the machine code on disk.

    There is no `parallel`, whose thread pool doesn't survive a fork, and no `fastmath`, which
    assumes that NaN never occurs.
    """
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return cast(Function, compiled)
