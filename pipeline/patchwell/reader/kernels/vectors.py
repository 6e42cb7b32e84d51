"""Vector operations for the compiled loops, in LLVM's portable terms.

numba's own loops pay for alias checks and a scalar tail on every short row, take long to compile, and have no way to
write past the cache. Nothing here checks a bound.

Each operation is a numba intrinsic. It is given the types of its arguments, and returns its signature with a `build`
function, which is given the arguments' values and emits the instructions. Most take a pointer and a position from it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from patchwell.reader.kernels.casts import from_float32, llvm_type, to_precise

# The size of a cache line, and the side of the square that is transposed at once.
LINE_BYTES = 64
TILE = 8

# The values that a row's loop takes at once.
_LANES = 8

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


def _intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """numba's decorator, with types."""
    compiled: Callable[..., Any] = intrinsic(definition)
    return compiled


class _Row:
    """Emits the loads and stores of the values from some position on."""

    def __init__(self, context: Any, builder: Any, pointer_type: Any, pointer: Any, position: Any) -> None:
        self._context = context
        self._builder = builder
        self._number_type = pointer_type.dtype
        self._element = llvm_type(context, pointer_type.dtype)
        self.first = builder.gep(builder.bitcast(pointer, self._element.as_pointer()), [position])

    def itemsize(self) -> int:
        return int(self._context.get_abi_sizeof(self._element))

    def load(self, x: Any, lanes: int) -> Any:
        return self._builder.load(self._vector_at(x, lanes), align=1)

    def store(self, x: Any, floats: Any, align: int = 1) -> Any:
        """Write float32 values, in the row's type."""
        vector = from_float32(self._context, self._builder, floats, self._number_type)
        return self._builder.store(vector, self._vector_at(x, floats.type.count), align=align)

    def _vector_at(self, x: Any, lanes: int) -> Any:
        vector_type = ir.VectorType(self._element, lanes)
        return self._builder.bitcast(self._builder.gep(self.first, [x]), vector_type.as_pointer())


@contextmanager
def _loop(builder: Any, start: Any, stop: Any, step: int) -> Iterator[Any]:
    """A loop that LLVM doesn't unroll. These wait for memory, so that would only lengthen compiling."""
    with cgutils.for_range_slice(builder, start, stop, _INT64(step)) as (x, _):
        yield x
        last_block = builder.block
    module = builder.module
    not_unrolled = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    # A loop's description starts with itself. The name only keeps it apart from the others until then.
    description = module.add_metadata([ir.MetaDataString(module, f"{builder.function.name} {last_block.name}")])
    description.operands = (description, not_unrolled)
    last_block.terminator.set_metadata("llvm.loop", description)


def _along(builder: Any, start: Any, stop: Any, emit: Callable[[Any, int], None]) -> None:
    """Emit a step for so many lanes at x, all along a row. The last vector moves back to end with it."""
    last = builder.sub(stop, _INT64(_LANES))
    with builder.if_else(builder.icmp_signed("<", last, start)) as (is_short, is_long):
        with is_short, _loop(builder, start, stop, 1) as x:
            emit(x, 1)
        with is_long:
            with _loop(builder, start, last, _LANES) as x:
                emit(x, _LANES)
            emit(last, _LANES)


def _shuffle(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    """Pick lanes from two vectors. The second's are numbered after the first's."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INT32, len(lanes)), lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    return _shuffle(builder, builder.insert_element(empty, scalar, _INT32(0)), empty, [0] * lanes)


@_intrinsic
def convert_row(
    _: Any, stored: Any, source: Any, slab: Any, target: Any, length: Any, conversion: Any, precise_like: Any
) -> Any:
    """Write `(stored - centre) * gain + bias`, clipped, as float32. It is worked out in the type of `precise_like`."""
    precise_type = precise_like.dtype

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored_row = _Row(context, builder, stored, *arguments[:2])
        slab_row = _Row(context, builder, slab, *arguments[2:4])
        given = cgutils.unpack_tuple(builder, arguments[5])
        numbers = [context.cast(builder, number, conversion.dtype, precise_type) for number in given]

        def emit(x: Any, lanes: int) -> None:
            centre, gain, bias, least, greatest = (_broadcast(builder, number, lanes) for number in numbers)
            value = to_precise(context, builder, stored_row.load(x, lanes), stored.dtype, precise_type)
            value = builder.fadd(builder.fmul(builder.fsub(value, centre), gain), bias)
            # Unlike a minimum and a maximum, these comparisons are sure to let NaN through.
            value = builder.select(builder.fcmp_ordered("<", value, least), least, value)
            value = builder.select(builder.fcmp_ordered(">", value, greatest), greatest, value)
            slab_row.store(x, to_precise(context, builder, value, precise_type, types.float32))

        _along(builder, _INT64(0), arguments[4], emit)

    return types.none(stored, types.intp, slab, types.intp, types.intp, conversion, precise_like), build


@_intrinsic
def copy_row(_: Any, slab: Any, source: Any, out: Any, target: Any, length: Any, streams: Any) -> Any:
    """Copy float32 values into any type. With `streams`, whole cache lines bypass the cache, and aren't read first."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        slab_row = _Row(context, builder, slab, *arguments[:2])
        out_row = _Row(context, builder, out, *arguments[2:4])
        stop, is_streamed = arguments[4:]
        line_values = LINE_BYTES // out_row.itemsize()

        def emit(x: Any, lanes: int) -> None:
            out_row.store(x, slab_row.load(x, lanes))

        # The whole lines lie between `head` and `tail`.
        to_next_line = builder.and_(builder.neg(builder.ptrtoint(out_row.first, _INT64)), _INT64(LINE_BYTES - 1))
        head = builder.udiv(to_next_line, _INT64(out_row.itemsize()))
        head = builder.select(builder.and_(is_streamed, builder.icmp_signed("<", head, stop)), head, stop)
        tail = builder.sub(stop, builder.urem(builder.sub(stop, head), _INT64(line_values)))
        _along(builder, _INT64(0), head, emit)
        with _loop(builder, head, tail, line_values) as x:
            _bypass_cache(builder, out_row.store(x, slab_row.load(x, line_values), align=LINE_BYTES))
        _along(builder, tail, stop, emit)

    return types.none(slab, types.intp, out, types.intp, types.intp, types.boolean), build


@_intrinsic
def reverse_row(_: Any, slab: Any, source: Any, out: Any, target: Any, length: Any) -> Any:
    """Copy float32 values from the last to the first."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        slab_row = _Row(context, builder, slab, *arguments[:2])
        out_row = _Row(context, builder, out, *arguments[2:4])
        stop = arguments[4]

        def emit(x: Any, lanes: int) -> None:
            vector = slab_row.load(builder.sub(builder.sub(stop, x), _INT64(lanes)), lanes)
            out_row.store(x, _shuffle(builder, vector, vector, list(reversed(range(lanes)))))

        _along(builder, _INT64(0), stop, emit)

    return types.none(slab, types.intp, out, types.intp, types.intp), build


@_intrinsic
def scatter_row(_: Any, slab: Any, source: Any, out: Any, target: Any, length: Any, stride: Any) -> Any:
    """Copy float32 values into any type, to places that are `stride` apart."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        slab_row = _Row(context, builder, slab, *arguments[:2])
        out_row = _Row(context, builder, out, *arguments[2:4])
        with _loop(builder, _INT64(0), arguments[4], 1) as x:
            out_row.store(builder.mul(x, arguments[5]), slab_row.load(x, 1))

    return types.none(slab, types.intp, out, types.intp, types.intp, types.intp), build


@_intrinsic
def transpose_tile(_: Any, slab: Any, source: Any, out: Any, target: Any, stride: Any, out_stride: Any) -> Any:
    """Turn the columns of `TILE` rows that are `stride` apart into rows that are `out_stride` apart."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        tile = _Row(context, builder, slab, *arguments[:2])
        out_tile = _Row(context, builder, out, *arguments[2:4])
        rows = [tile.load(builder.mul(arguments[4], _INT64(row)), TILE) for row in range(TILE)]
        # Interleaving the first half of the rows with the second, log2(TILE) times, transposes them.
        half = TILE // 2
        low_lanes = [lane // 2 + lane % 2 * TILE for lane in range(TILE)]
        high_lanes = [lane + half for lane in low_lanes]
        for _ in range(TILE.bit_length() - 1):
            interleaved = []
            for upper, lower in zip(rows[:half], rows[half:], strict=True):
                interleaved.append(_shuffle(builder, upper, lower, low_lanes))
                interleaved.append(_shuffle(builder, upper, lower, high_lanes))
            rows = interleaved
        for row, vector in enumerate(rows):
            out_tile.store(builder.mul(arguments[5], _INT64(row)), vector)

    return types.none(slab, types.intp, out, types.intp, types.intp, types.intp), build


@_intrinsic
def clear_bytes(_: Any, address: Any, length: Any) -> Any:
    """Write zeros from an address on."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTE_POINTER), arguments[1], 0)

    return types.none(types.intp, types.intp), build


@_intrinsic
def copy_bytes(_: Any, source: Any, target: Any, length: Any) -> Any:
    """Copy bytes from one address to another. The two stretches must not overlap."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source, target = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], itemsize=1)

    return types.none(types.intp, types.intp, types.intp), build


@_intrinsic
def repeat_line(_: Any, source: Any, target: Any, length: Any) -> Any:
    """Fill so many bytes from an aligned address on with the cache line at another, past the cache."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line_pointer = ir.VectorType(_INT32, LINE_BYTES // 4).as_pointer()
        line = builder.load(builder.inttoptr(arguments[0], line_pointer), align=1)
        with _loop(builder, arguments[1], builder.add(*arguments[1:]), LINE_BYTES) as address:
            _bypass_cache(builder, builder.store(line, builder.inttoptr(address, line_pointer), align=LINE_BYTES))

    return types.none(types.intp, types.intp, types.intp), build


def _bypass_cache(builder: Any, store: Any) -> None:
    store.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))


@_intrinsic
def finish_streaming(_: Any) -> Any:
    """Make streamed lines visible to other threads."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), build


def emit_prefetch(builder: Any, pointer: Any, locality: int = 2) -> None:
    """Emit the instruction that asks for an address to be brought into the cache. Locality 3 is its first level."""
    function_type = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    for_reading = _INT32(0)
    as_data = _INT32(1)
    builder.call(function, [builder.bitcast(pointer, _BYTE_POINTER), for_reading, _INT32(locality), as_data])


@_intrinsic
def prefetch(_: Any, values: Any, position: Any) -> Any:
    """Ask for a value of a flat array to be brought into the cache. It is only a hint, so it may point outside."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(
            builder, builder.gep(context.make_array(values)(context, builder, arguments[0]).data, arguments[1:])
        )

    return types.none(values, types.intp), build


@_intrinsic
def prefetch_soon(_: Any, stored: Any, position: Any) -> Any:
    """As `prefetch`, from a pointer, for a value that is needed so soon that it can go into the first level."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, _Row(context, builder, stored, *arguments).first, locality=3)

    return types.none(stored, types.intp), build


@_intrinsic
def integers_at(_: Any, address: Any) -> Any:
    """Turn an address into a pointer to int64."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _INT64.as_pointer())

    return types.CPointer(types.int64)(types.intp), build


@_intrinsic
def three_at(_: Any, values: Any, position: Any) -> Any:
    """Read three neighbours from a contiguous array, as if it were flat. That compiles to far less than indexing."""
    if values.layout != "C":
        return None
    triple = types.UniTuple(values.dtype, 3)

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.gep(context.make_array(values)(context, builder, arguments[0]).data, arguments[1:])
        return builder.load(builder.bitcast(first, context.get_value_type(triple).as_pointer()))

    return triple(values, types.intp), build
