"""Lower a layer that takes a tensor of a narrow type: bfloat16, or a float or an integer of a few bits.

No kernel computes in such a type, so these tensors come only from weights, and are held exactly in a wider one. A layer
may convert them, or move their elements about. Any other is refused for their type.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import ml_dtypes
from onnx import TensorProto, helper

from ...ir import CompileError, require
from ...ir.interpreter import static_value
from ...ir.measuring import Measurer
from .layer import Lowered
from .operators.control import Subgraph
from .operators.quantization import dequantize
from .values import Narrow, Value, kind_of, tensor, weight, widened

_MOVERS = (
    *("Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_READERS = ("Cast", "CastLike", "Shape", "Size")


def _dequantize(
    x: Value, scale: Value, zero: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    """The result has the type of the scale unless another is named, so it may be narrow too."""
    require(zero is None or kind_of(zero) == kind_of(x), f"its zero point is not {kind_of(x)}")
    steps, step = tensor(widened(x)), tensor(widened(scale))
    require(isinstance(x, Narrow) or steps.dtype.kind in "iu", f"its input cannot be {kind_of(x)}")
    require(step.dtype.kind == "f", f"its scale cannot be {kind_of(scale)}")
    code = output_dtype or helper.np_dtype_to_tensor_dtype(scale.dtype if isinstance(scale, Narrow) else step.dtype)
    origin = None if zero is None else tensor(widened(zero))
    in_type = partial(dequantize, steps, step, origin, axis=axis, block_size=block_size)
    if code != TensorProto.BFLOAT16:
        return in_type(output_dtype=code)
    exact = static_value(in_type(output_dtype=TensorProto.FLOAT))
    if exact is None:
        raise CompileError("only weights can be dequantised to bfloat16")
    return weight(exact.astype(ml_dtypes.bfloat16))


def lower_narrow(
    layer: Lowered, inputs: Sequence[Value], subgraphs: Mapping[str, Subgraph], measurer: Measurer
) -> dict[str, Value]:
    name, first = layer.operator.schema.name, inputs[0]
    if name == "DequantizeLinear":
        return {layer.outputs[0]: _dequantize(*inputs, **layer.attributes)}
    if name == "GatherBlockQuantized":  # Its table and its zero points, but not its scales.
        inputs = [widened(x) if isinstance(x, Narrow) and x.node.dtype.kind == "i" else x for x in inputs]
    elif name in _READERS:
        inputs = [widened(first), *inputs[1:]]
    elif name in _MOVERS and isinstance(first, Narrow):
        data = inputs if name == "Concat" else [first]
        require(len(set(map(kind_of, data))) == 1, "its inputs have different types")
        results = layer.lower([*map(widened, data), *inputs[len(data) :]], subgraphs, measurer)
        return {output: Narrow(tensor(y), first.dtype) for output, y in results.items()}
    return layer.lower(inputs, subgraphs, measurer)
