"""Lower a layer that takes a tensor of a narrow type: bfloat16, or a float or an integer of a few bits.

No kernel computes in such a type, so these tensors come only from weights, and are read exactly as a wider one. A layer
may convert them, or move their elements about. Any other is refused for their type.
"""

from collections.abc import Mapping, Sequence

import ml_dtypes
from onnx import TensorProto, helper

from ...ir import CompileError, Node, build, nn, require
from ...ir.interpreter import static_value
from ...ir.measuring import Measurer
from ...ir.nn.indexing import take
from ...ir.ops import Constant
from ...ir.stored import decodes_behind
from .layer import Lowered
from .operators.contrib.packed import require_blocks
from .operators.control import Subgraph
from .operators.quantization import dequantized
from .tensors import element_type
from .values import Narrow, Value, code_of, kind_of, tensor, weight, widened

_MOVERS = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_READERS = ("Cast", "CastLike", "Shape", "Size")


def _settled(x: Node) -> Node:
    value = static_value(x)
    return x if value is None else build.constant(value)


def _dequantize(
    x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    """The result has the type of the scale unless another is named, so it may be narrow too."""
    require(zero is None or kind_of(zero) == kind_of(x), f"its zero point is not {kind_of(x)}")
    steps, step = tensor(widened(x)), _settled(tensor(widened(scale)))
    require(isinstance(x, Narrow) or steps.dtype.kind in "iu", f"its input cannot be {kind_of(x)}")
    require(step.dtype.kind == "f", f"its scale cannot be {kind_of(scale)}")
    result = output_dtype or helper.np_dtype_to_tensor_dtype(scale.dtype if isinstance(scale, Narrow) else step.dtype)
    origin = None if zero is None else _settled(tensor(widened(zero)))
    code = code_of(x.dtype if isinstance(x, Narrow) else steps.dtype)
    real = dequantized(
        code, _settled(steps) if isinstance(step.op, Constant) else steps, step, origin, axis, block_size
    )
    if result != TensorProto.BFLOAT16:
        require(element_type(result).kind == "f", f"it cannot dequantise to {element_type(result)}")
        return build.cast(real, element_type(result))
    exact = static_value(real)
    if exact is None:
        raise CompileError("only weights can be dequantised to bfloat16")
    return weight(exact.astype(ml_dtypes.bfloat16))


def _gather_blocks(
    table: Narrow,
    indices: Value,
    scales: Value,
    zeros: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    require(table.dtype.name in (f"int{bits}", f"uint{bits}"), f"a table of {bits} bits cannot be {kind_of(table)}")
    require_blocks(bits, block_size)
    rows = _dequantize(table, tensor(scales), zeros, axis=quantize_axis, block_size=block_size)
    return take(tensor(rows), tensor(indices), gather_axis)


def _cast_again(x: Value, y: Node) -> Node:
    """`y`, which is made from `x`. If it is those weights as floats, it keeps their few bits and not a byte each."""
    match x:
        case Narrow(Node(Constant(numbers)), dtype) if decodes_behind(y):
            return build.cast(nn.widened_weights(dtype.name, numbers), y.dtype)
    return y


def lower_narrow(
    layer: Lowered, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph], measurer: Measurer
) -> dict[str, Value]:
    name, first = layer.operator.schema.name, inputs[0]
    if name == "DequantizeLinear":
        return {layer.outputs[0]: _dequantize(*inputs, **layer.attributes)}
    if name == "GatherBlockQuantized" and isinstance(first, Narrow):
        return {layer.outputs[0]: _gather_blocks(first, *inputs[1:], **layer.attributes)}
    if name in _READERS:
        results = layer.lower([widened(first), *inputs[1:]], subgraphs, measurer)
        return {output: _cast_again(first, tensor(y)) for output, y in results.items()}
    if name in _MOVERS and isinstance(first, Narrow):
        data = inputs if name == "Concat" else [first]
        require(len(set(map(kind_of, data))) == 1, "its inputs have different types")
        results = layer.lower([*map(widened, data), *inputs[len(data) :]], subgraphs, measurer)
        return {output: Narrow(tensor(y), first.dtype) for output, y in results.items()}
    return layer.lower(inputs, subgraphs, measurer)
