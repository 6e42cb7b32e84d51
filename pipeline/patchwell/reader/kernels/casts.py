"""The instructions that turn vectors of one type of number into another, also of the two types that numba lacks.

float16 and bfloat16 travel as their bits. LLVM's own conversions of them call a C library on most processors, and the
compiled code isn't linked to one. So they are spelt out in integers, unless the processor is known to have them.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

# To numba, each half type is a record of one field, which is named after it.
_FLOAT16 = numba.from_dtype(np.dtype([("float16", np.uint16)]))
_BFLOAT16 = numba.from_dtype(np.dtype([("bfloat16", np.uint16)]))

_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)

# The bits of float32 values.
_MAGNITUDE = 0x7FFF_FFFF
_INFINITY = 0x7F80_0000
_ONE_HALF = 0x3F00_0000
_LEAST_NORMAL_FLOAT16 = 0x3880_0000
_BEYOND_FLOAT16 = 0x4780_0000
# What a float32 has more than a float16: the bits of its fraction, and the bias of its exponent.
_EXTRA_BITS = 13
_EXTRA_BIAS = (127 - 15) << 23


def numba_type(dtype: np.dtype[Any]) -> Any:
    """Return what stands for a NumPy type in compiled code."""
    halves = {"float16": _FLOAT16, "bfloat16": _BFLOAT16}
    return halves[dtype.name] if dtype.name in halves else numba.from_dtype(dtype)


def llvm_type(context: Any, number_type: Any) -> Any:
    """Return how a value of a `numba_type` lies in memory."""
    return _INT16 if number_type in (_FLOAT16, _BFLOAT16) else context.get_data_type(number_type)


def to_precise(context: Any, builder: Any, vector: Any, stored_type: Any, precise_type: Any) -> Any:
    """Turn stored values into float32 or float64."""
    wanted = _like(vector, llvm_type(context, precise_type))
    if stored_type in types.integer_domain:
        return builder.sitofp(vector, wanted) if stored_type.signed else builder.uitofp(vector, wanted)
    if stored_type == _FLOAT16:
        vector = _from_float16(builder, vector)
    if vector.type == wanted:
        return vector
    return builder.fpext(vector, wanted) if precise_type == types.float64 else builder.fptrunc(vector, wanted)


def from_float32(context: Any, builder: Any, vector: Any, out_type: Any) -> Any:
    """Turn float32 values into those of a batch. Half types are rounded to the nearest, and ties to the even."""
    wanted = _like(vector, llvm_type(context, out_type))
    if out_type == _BFLOAT16:
        return builder.trunc(_to_bfloat16(builder, vector), wanted)
    if out_type == _FLOAT16 and _rounds_to_float16(context):
        return builder.bitcast(builder.fptrunc(vector, _like(vector, ir.HalfType())), wanted)
    if out_type == _FLOAT16:
        return builder.trunc(_to_float16(builder, vector), wanted)
    if out_type in types.integer_domain:
        # These are class ids. Few processors turn floats straight into 64-bit integers in vectors.
        ids = builder.fptosi(vector, _like(vector, _INT32))
        if ids.type == wanted:
            return ids
        return builder.sext(ids, wanted) if out_type.bitwidth > _INT32.width else builder.trunc(ids, wanted)
    return builder.fpext(vector, wanted) if out_type == types.float64 else vector


def _rounds_to_float16(context: Any) -> bool:
    """Whether the processor that is compiled for has an instruction for it."""
    triple, _, features = context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or {"+avx", "+f16c"} <= set(features.split(","))


def _like(vector: Any, element: Any) -> Any:
    return ir.VectorType(element, vector.type.count)


def _repeated(vector: Any, number: int) -> Any:
    return ir.Constant(_like(vector, _INT32), [number] * vector.type.count)


def _without_last_bits(builder: Any, bits: Any, count: int) -> Any:
    """Shift to the right, rounding to the nearest and ties to the even."""
    each = partial(_repeated, bits)
    is_odd = builder.and_(builder.lshr(bits, each(count)), each(1))
    just_under_half = each(2 ** (count - 1) - 1)
    return builder.lshr(builder.add(builder.add(bits, just_under_half), is_odd), each(count))


def _to_bfloat16(builder: Any, vector: Any) -> Any:
    each = partial(_repeated, vector)
    bits = builder.bitcast(vector, _like(vector, _INT32))
    nan = builder.or_(builder.and_(builder.lshr(bits, each(16)), each(0x8000)), each(0x7FC0))
    return builder.select(builder.fcmp_unordered("uno", vector, vector), nan, _without_last_bits(builder, bits, 16))


def _to_float16(builder: Any, vector: Any) -> Any:
    each = partial(_repeated, vector)
    bits = builder.bitcast(vector, _like(vector, _INT32))
    magnitude = builder.and_(bits, each(_MAGNITUDE))
    normal = _without_last_bits(builder, builder.sub(magnitude, each(_EXTRA_BIAS)), _EXTRA_BITS)
    # The float32 values after 0.5 are as far apart as float16's subnormals, so adding it rounds to one of those.
    shifted = builder.fadd(builder.bitcast(magnitude, vector.type), builder.bitcast(each(_ONE_HALF), vector.type))
    subnormal = builder.sub(builder.bitcast(shifted, bits.type), each(_ONE_HALF))
    nan = builder.or_(builder.and_(builder.lshr(bits, each(_EXTRA_BITS)), each(0x3FF)), each(0x7E00))

    half = builder.select(builder.icmp_signed("<", magnitude, each(_LEAST_NORMAL_FLOAT16)), subnormal, normal)
    half = builder.select(builder.icmp_signed(">=", magnitude, each(_BEYOND_FLOAT16)), each(0x7C00), half)
    half = builder.select(builder.icmp_signed(">", magnitude, each(_INFINITY)), nan, half)
    return builder.or_(half, builder.and_(builder.lshr(bits, each(16)), each(0x8000)))


def _from_float16(builder: Any, vector: Any) -> Any:
    each = partial(_repeated, vector)
    floats = _like(vector, ir.FloatType())
    bits = builder.zext(vector, _like(vector, _INT32))
    magnitude = builder.and_(bits, each(0x7FFF))
    normal = builder.add(builder.shl(magnitude, each(_EXTRA_BITS)), each(_EXTRA_BIAS))
    # This undoes the addition in `_to_float16`.
    shifted = builder.bitcast(builder.add(magnitude, each(_ONE_HALF)), floats)
    subnormal = builder.bitcast(builder.fsub(shifted, builder.bitcast(each(_ONE_HALF), floats)), bits.type)

    whole = builder.select(builder.icmp_signed("<", magnitude, each(0x400)), subnormal, normal)
    not_finite = builder.or_(normal, each(_INFINITY))
    whole = builder.select(builder.icmp_signed(">=", magnitude, each(0x7C00)), not_finite, whole)
    return builder.bitcast(builder.or_(whole, builder.shl(builder.xor(bits, magnitude), each(16))), floats)
