"""Parts of a kernel that are compiled apart, when they are first needed, and called by their address.

numba would compile the whole kernel again for every pair of stored type and output type, at several seconds each.
Like this, the kernel is compiled once, and a new type costs only the small part that touches its values. What only
some calls need, such as turning a patch, isn't compiled until one does.

A variant's first arguments are pointers, whose types tell it apart. The rest have the same types in all variants.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from patchwell.reader.kernels.casts import numba_type


def address_of(compiled: Any, pointed_to: Sequence[DTypeLike], others: tuple[Any, ...]) -> int:
    """Compile a variant, or load it from the disk.

    Args:
        compiled: A function that is marked as a `variant`.
        pointed_to: The type that each of its pointers leads to.
        others: The numba types of its other arguments.
    """
    pointers = [types.CPointer(numba_type(np.dtype(dtype))) for dtype in pointed_to]
    argument_types = (*pointers, *others)
    compiled.compile(argument_types)
    result = compiled.overloads[argument_types]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


def caller(pointers: int, others: tuple[Any, ...], result: Any = types.none) -> Callable[..., Any]:
    """Make the operation that calls a variant. It takes the address, and a tuple with pointers as integers.

    It calls as numba's own functions do, which saves a wrapper. A variant raises nothing, so its status isn't checked.
    """
    passed_types = (types.voidptr,) * pointers + others

    def call(_: Any, address: Any, arguments: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
            values = cgutils.unpack_tuple(builder, given[1])
            values[:pointers] = [builder.inttoptr(value, cgutils.voidptr_t) for value in values[:pointers]]
            function_type = context.call_conv.get_function_type(result, passed_types)
            function = builder.inttoptr(given[0], function_type.as_pointer())
            _, returned = context.call_conv.call_function(builder, function, result, passed_types, values)
            return returned

        # numba converts the arguments to these types, or refuses to compile.
        argument_types = types.Tuple((types.intp,) * pointers + others)
        return result(types.intp, argument_types), build

    compiled: Callable[..., Any] = intrinsic(call)
    return compiled


def _address_in(_: Any, pointer: Any) -> Any:
    """Turn a pointer or an array into the address of its first value."""

    def build(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        is_array = isinstance(pointer, types.Array)
        first = context.make_array(pointer)(context, builder, given[0]).data if is_array else given[0]
        return builder.ptrtoint(first, cgutils.intp_t)

    return types.intp(pointer), build


address_in: Callable[..., int] = intrinsic(_address_in)
