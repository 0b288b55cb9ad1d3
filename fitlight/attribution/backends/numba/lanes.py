"""A Numba type for a small block of floats that stays in the processor's vector registers.

It supports a tensor's arithmetic, so formulas written for tensors compile unchanged. Numba itself vectorises only
innermost loops, and no exponentials. Offsets and strides count elements from an array's first, and nothing here checks
bounds.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, overload_method, register_model, type_callable

HAS_AVX512 = "+avx512f" in (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES)
BLOCK_ROWS, LANES = (6, 16) if HAS_AVX512 else (3, 8)
"""The shape of a block. Four accumulator blocks and their operands fit in the registers."""
EXP2_COEFFICIENTS = (2.885408124, 0.115236065)
"""(a, b): with Q = a + b x², (Q + x) / (Q − x) is a minimax fit of 2^x on [−½, ½]. The sigmoid is accurate to 2e-7."""
ROUNDING_BIAS = 1.5 * 2**23 + 127
"""Adding this rounds a float32 to an integer n, and leaves the biased exponent of 2^n in the low bits of the sum."""
LOG2_E = math.log2(math.e)

FLOAT = ir.FloatType()
FLOAT_VECTOR = ir.VectorType(FLOAT, LANES)
INT_VECTOR = ir.VectorType(cgutils.int32_t, LANES)


class Block(types.Type):
    """The Numba type of [BLOCK_ROWS, LANES] single-precision floats."""


BLOCK = Block("fitlight.Block")


@register_model(Block)
class _BlockModel(models.PrimitiveModel):
    def __init__(self, manager: Any, block: Block) -> None:
        super().__init__(manager, block, ir.ArrayType(FLOAT_VECTOR, BLOCK_ROWS))


def _broadcast_scalar(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Return a vector with `scalar` in every lane."""
    vector = builder.insert_element(FLOAT_VECTOR(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(vector, vector, INT_VECTOR(None))


def _define_elementwise(build_row: Callable[..., ir.Value], function: Any = None) -> Any:
    """Define `function`, or a new one, for two blocks or a block and a scalar, and return it.

    `build_row` takes the IR builder and one row of each operand, and returns that row of the result.
    """
    function = function or (lambda a, b: None)

    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = [
            cgutils.unpack_tuple(builder, arg)
            if arg_type == BLOCK
            else [_broadcast_scalar(builder, context.cast(builder, arg, arg_type, types.float32))] * BLOCK_ROWS
            for arg_type, arg in zip(signature.args, args, strict=True)
        ]
        return cgutils.pack_array(builder, [build_row(builder, *rows) for rows in zip(*operands, strict=True)])

    type_callable(function)(lambda _: lambda a, b: BLOCK if BLOCK in (a, b) else None)
    for arg_types in ((Block, Block), (Block, types.Number), (types.Number, Block)):
        lower_builtin(function, *arg_types)(lower_call)
    return function


for _build_instruction, _operator in (
    (ir.IRBuilder.fadd, operator.add),
    (ir.IRBuilder.fsub, operator.sub),
    (ir.IRBuilder.fmul, operator.mul),
    (ir.IRBuilder.fdiv, operator.truediv),
):
    # "contract" allows fused multiply-add, and no other rearrangement.
    _define_elementwise(partial(_build_instruction, flags=["contract"]), _operator)

# These propagate NaN, as torch does.
clamp_min = _define_elementwise(lambda builder, a, low: builder.select(builder.fcmp_ordered("<", a, low), low, a))
clamp_max = _define_elementwise(lambda builder, a, high: builder.select(builder.fcmp_ordered(">", a, high), high, a))
_scale_by_exp2 = _define_elementwise(
    lambda builder, a, biased: builder.fmul(
        a,
        builder.bitcast(builder.shl(builder.bitcast(biased, INT_VECTOR), INT_VECTOR(23)), FLOAT_VECTOR),
        flags=["contract"],
    )
)
"""a × 2^n, where `biased` is n + `ROUNDING_BIAS`."""


def _compute_sigmoid(a: Any) -> Any:
    """Return the sigmoid of a block. The rational fit of 2^x and the sigmoid share one division."""
    exponent = clamp_max(clamp_min(a, -40), 40) * -LOG2_E
    biased = exponent + ROUNDING_BIAS
    fraction = exponent - (biased - ROUNDING_BIAS)
    even_term = EXP2_COEFFICIENTS[0] + EXP2_COEFFICIENTS[1] * (fraction * fraction)
    denominator = even_term - fraction
    return denominator / (denominator + _scale_by_exp2(even_term + fraction, biased))


_overload_block_method = partial(overload_method, Block, jit_options={"forceinline": True}, strict=False)
_overload_block_method("sigmoid")(lambda a: _compute_sigmoid)
_overload_block_method("relu")(lambda a: lambda a: clamp_min(a, 0))


def _get_address(context: Any, builder: ir.IRBuilder, array_type: Any, array: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def _get_strided_addresses(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    """Return the address of each row of a block, for the arguments (array, offset, row_stride)."""
    base = _get_address(context, builder, signature.args[0], *args[:2])
    row_stride = args[2]
    return [builder.gep(base, [builder.mul(row_stride, row_stride.type(row))]) for row in range(BLOCK_ROWS)]


def _get_indexed_addresses(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    """Return the address of each row of a block, for the arguments (array, offset, row_offsets, start)."""
    base = _get_address(context, builder, signature.args[0], *args[:2])
    row_offsets = _get_address(context, builder, signature.args[2], *args[2:])
    return [
        builder.gep(base, [builder.load(builder.gep(row_offsets, [cgutils.int32_t(row)]))]) for row in range(BLOCK_ROWS)
    ]


def _load_vectors(get_addresses: Callable[..., list[ir.Value]], context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
    """Return the block whose rows start at the addresses that `get_addresses` returns for the `call`."""
    pointers = (
        builder.bitcast(address, FLOAT_VECTOR.as_pointer()) for address in get_addresses(context, builder, *call)
    )
    return cgutils.pack_array(builder, [builder.load(pointer, align=4) for pointer in pointers])


@intrinsic
def create_zero_block(_: Any) -> Any:
    """Return a block of −0.0. Unlike +0.0, it is the additive identity, so the compiler may omit adding it."""
    return BLOCK(), lambda context, builder, *_: cgutils.pack_array(
        builder, [FLOAT_VECTOR([-0.0] * LANES)] * BLOCK_ROWS
    )


@intrinsic
def load_block(_: Any, array: Any, offset: Any, row_stride: Any) -> Any:
    """Return the block whose rows start at `offset + row * row_stride`."""
    return BLOCK(array, types.intp, types.intp), partial(_load_vectors, _get_strided_addresses)


@intrinsic
def gather_rows(_: Any, array: Any, offset: Any, row_offsets: Any, start: Any) -> Any:
    """Return the block whose rows start at `offset + row_offsets[start + row]`."""
    return BLOCK(array, types.intp, row_offsets, types.intp), partial(_load_vectors, _get_indexed_addresses)


@intrinsic
def gather_scalars(_: Any, array: Any, offset: Any, row_offsets: Any, start: Any) -> Any:
    """Return the block whose rows hold, in every lane, the element at `offset + row_offsets[start + row]`."""

    def lower_call(context: Any, builder: ir.IRBuilder, *call: Any) -> ir.Value:
        addresses = _get_indexed_addresses(context, builder, *call)
        return cgutils.pack_array(builder, [_broadcast_scalar(builder, builder.load(address)) for address in addresses])

    return BLOCK(array, types.intp, row_offsets, types.intp), lower_call


def _define_store(store_row: Callable[[ir.IRBuilder, ir.Value, ir.Value], None]) -> Any:
    """Return an intrinsic of (array, offset, row_stride, block) that applies `store_row` to each row of the block."""

    def lower_call(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        for address, row in zip(
            _get_strided_addresses(context, builder, signature, args),
            cgutils.unpack_tuple(builder, args[3]),
            strict=True,
        ):
            store_row(builder, address, row)
        return context.get_dummy_value()

    return intrinsic(
        lambda _, array, offset, row_stride, block: (types.void(array, types.intp, types.intp, BLOCK), lower_call)
    )


@_define_store
def store_block(builder: ir.IRBuilder, address: ir.Value, row: ir.Value) -> None:
    builder.store(row, builder.bitcast(address, FLOAT_VECTOR.as_pointer()), align=4)


@_define_store
def store_row_sums(builder: ir.IRBuilder, address: ir.Value, row: ir.Value) -> None:
    """Store one element for each row: the sum of its lanes."""
    sum_lanes = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(FLOAT, [FLOAT, FLOAT_VECTOR]), f"llvm.vector.reduce.fadd.v{LANES}f32"
    )
    builder.store(builder.call(sum_lanes, [FLOAT(-0.0), row], fastmath=["reassoc"]), address)
