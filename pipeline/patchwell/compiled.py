"""How hot loops are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., object])

# A sum is kept in so many parts. That lets its loop vectorise, in an order that is the same on every processor.
LANES = 256


def kernel(function: Function) -> Function:
    """Compile on first use, release the GIL and cache the machine code on disk.

    There is no `parallel`, whose thread pool doesn't survive a fork, and no `fastmath`, which
    assumes that NaN never occurs. The cache goes by the kernel's own file, so touch that after changing a part
    that lies in another.
    """
    try:
        compiled = numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
    return cast(Function, compiled)


def inner(function: Function) -> Function:
    """A part of a kernel that makes no array, and so needn't count references to those that it is given.

    Each count is an atomic operation, which also waits for every write that is under way.
    """
    options: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "forceinline": True}
    return cast(Function, numba.njit(**options)(function))
