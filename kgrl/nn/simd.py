"""A numba type for SIMD vectors of `LANE_COUNT` float32 values, with +, - and *, which broadcast a scalar operand.

LLVM vectorizes a loop over a row too, but on rows as short as the GNN's its checks take longer than the arithmetic.
It splits these vectors to fit the CPU's registers. An `index` is that of a vector's first element, is not negative,
and is not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

from kgrl.kernels import kernel

LANE_COUNT = 16
_FLOAT_ALIGNMENT = 4
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
intrinsic: Any = extending.intrinsic  # Its type stub makes callers pass the typing context too.


class VectorType(types.Type):
    """The type of the values that `load_vector` returns."""


_VECTOR = VectorType(f"float32x{LANE_COUNT}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, _LLVM_VECTOR)


def _emit_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the vector's address, given an array and an index as the first two of `arguments`."""
    array_type, index_type = signature.args[:2]
    indices = [(arguments[1], index_type)]
    if isinstance(index_type, types.Tuple | types.UniTuple):
        indices = list(zip(cgutils.unpack_tuple(builder, arguments[1]), index_type.types, strict=True))
    offsets = [context.cast(builder, value, value_type, types.intp) for value, value_type in indices]
    array = context.make_array(array_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, offsets)
    return builder.bitcast(pointer, _LLVM_VECTOR.as_pointer())


def _emit_vector(context: Any, builder: Any, value: Any, value_type: types.Type) -> Any:
    """Return `value` if it is a vector, and otherwise a vector with `value` in every lane."""
    if value_type == _VECTOR:
        return value
    scalar = context.cast(builder, value, value_type, types.float32)
    first_lane = builder.insert_element(_LLVM_VECTOR(None), scalar, cgutils.int32_t(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(cgutils.int32_t, LANE_COUNT)(None))


def _is_contiguous_float32(array: types.Type) -> bool:
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load_vector(typing_context: Any, array: Any, index: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, arguments), align=_FLOAT_ALIGNMENT)

    return (_VECTOR(array, index), emit_code) if _is_contiguous_float32(array) else None


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_pointer(context, builder, signature, arguments), align=_FLOAT_ALIGNMENT)

    return (types.void(array, index, _VECTOR), emit_code) if _is_contiguous_float32(array) else None


@kernel(inline="always")
def accumulate_vector(array: Any, index: Any, vector: Any) -> None:
    store_vector(array, index, load_vector(array, index) + vector)


@intrinsic
def make_zero_vector(typing_context: Any) -> Any:
    return _VECTOR(), lambda *_: _LLVM_VECTOR(None)


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _LLVM_VECTOR])
        name = f"llvm.vector.reduce.fadd.v{LANE_COUNT}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, [ir.FloatType()(-0.0), arguments[0]], fastmath=["reassoc"])

    return types.float32(_VECTOR), emit_code


@intrinsic
def mask_nonpositive(typing_context: Any, vector: Any, condition: Any) -> Any:
    """Return `vector`, with 0 in the lanes where `condition <= 0`. A NaN thus passes a ReLU, as it does in torch."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zeros = _LLVM_VECTOR(None)
        return builder.select(builder.fcmp_ordered("<=", arguments[1], zeros), zeros, arguments[0])

    return _VECTOR(_VECTOR, _VECTOR), emit_code


def _register_operators(instruction: str, *operators: Callable[[Any, Any], Any]) -> None:
    """Compile `operators` to the LLVM `instruction` wherever an operand is a vector."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = (_emit_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True))
        return getattr(builder, instruction)(*operands, flags=["contract"])

    @intrinsic
    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return _VECTOR(left, right), emit_code

    def select_implementation(left: Any, right: Any) -> Any:
        return (lambda left, right: apply_instruction(left, right)) if _VECTOR in (left, right) else None

    for function in operators:
        overload(function, strict=False)(select_implementation)


_register_operators("fadd", operator.add, operator.iadd)
_register_operators("fsub", operator.sub)
_register_operators("fmul", operator.mul)
