"""ONNX's tensors and tensor types as NumPy arrays and ports."""

from collections import Counter
from functools import cached_property
from math import prod
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import (
    GraphProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TensorShapeProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from ...ir import Array, CompileError, DType, Node, Port, blame, require, types
from ...ir.types import ceil_div, format_shape
from ..common.files import reading, sidecar
from .values import WIDER, Narrow, weight

DTYPES: dict[int, DType] = {  # In the order in which messages list them.
    helper.np_dtype_to_tensor_dtype(dtype): dtype
    for dtype in sorted(types.DTYPES, key=lambda dtype: ("biuf".index(dtype.kind), dtype.itemsize))
}
_NARROW_DTYPES: dict[int, DType] = {
    code: dtype for code in helper.get_all_tensor_dtypes() if (dtype := helper.tensor_dtype_to_np_dtype(code)) in WIDER
}

NO_STRINGS = (
    "tensors of type string are not supported: fit and export the model with integers for its labels and categories, "
    "or name only its numeric results with --outputs"
)


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else f"number {code}"


def element_type(code: int) -> DType:
    require(code != TensorProto.STRING, NO_STRINGS)
    if code not in DTYPES:
        raise CompileError(f"tensors of type {type_name(code)} are not supported")
    return DTYPES[code]


def text(value: str | bytes) -> str:
    """Protobuf hands over as bytes both string attributes and any name that is not valid UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def _extent(dimension: TensorShapeProto.Dimension) -> int | str | None:
    """Some exporters write an open extent as -1 or as "?"."""
    if dimension.HasField("dim_value"):
        return dimension.dim_value if dimension.dim_value >= 0 else None
    return None if dimension.dim_param in ("", "?") else text(dimension.dim_param)


def port(value: ValueInfoProto) -> Port:
    kind = value.type.WhichOneof("value") or "missing_type"
    require(kind == "tensor_type", f"only tensors are supported, and this is a {kind.replace('_', ' ')}")
    tensor = value.type.tensor_type
    shape = tuple(map(_extent, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(text(value.name), element_type(tensor.elem_type), shape)


def _external_bytes(tensor: TensorProto, count: int, model: Path) -> Array:
    fields = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    require(fields.get("location"), "its external data has no location")
    with blame(f"external data {fields['location']!r}"), reading():
        path = sidecar(model, fields["location"])
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", count))
        require(length == count, f"its length is {length} bytes, but its shape and type take {count}")
        size = path.stat().st_size
        require(0 <= offset <= size - length, f"{length} bytes at offset {offset} do not fit in a file of {size}")
        return np.fromfile(path, np.uint8, length, offset=offset)


def _read_external(tensor: TensorProto, dtype: DType, model: Path) -> Array:
    count = prod(tensor.dims)
    if dtype not in WIDER:
        return _external_bytes(tensor, count * dtype.itemsize, model).view(dtype.newbyteorder("<")).reshape(tensor.dims)
    bits = (ml_dtypes.finfo if WIDER[dtype].kind == "f" else ml_dtypes.iinfo)(dtype).bits
    packed = _external_bytes(tensor, ceil_div(count * bits, 8), model).tobytes()
    return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=packed))


def _read_sparse(tensor: SparseTensorProto, model: Path) -> Array:
    values, indices = decode(tensor.values, model), decode(tensor.indices, model)
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    fits = indices.dtype.kind == "i" and values.ndim == 1 and indices.shape in [values.shape, (values.size, dense.ndim)]
    require(fits, "its sparse indices do not match its values")
    limit = dense.size if indices.ndim == 1 else np.array(dense.shape)
    require(np.all((indices >= 0) & (indices < limit)), f"a sparse index is outside {format_shape(dense.shape)}")
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def decode(tensor: TensorProto | SparseTensorProto, model: Path) -> Array:
    """The value of a tensor of the model at path `model`. It shares no memory with the protobuf."""
    try:
        if isinstance(tensor, SparseTensorProto):
            return _read_sparse(tensor, model)
        dtype = _NARROW_DTYPES[code] if (code := tensor.data_type) in _NARROW_DTYPES else element_type(code)
        require(min(tensor.dims, default=0) >= 0, f"shape {format_shape(tensor.dims)} has a negative extent")
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, dtype, model)
        return numpy_helper.to_array(tensor)
    except (ValueError, MemoryError) as error:
        raise CompileError(f"its data is damaged, or does not fit shape {format_shape(tensor.dims)}: {error}") from None


class Initializer:
    """A weight that is decoded on first use.

    Any part of a parsed file keeps all of it in memory, so the file is freed once every weight has let go of its part.
    """

    def __init__(self, tensor: TensorProto | SparseTensorProto, model: Path) -> None:
        self._tensor, self._model = tensor, model

    @cached_property
    def _array(self) -> Array:
        array = decode(self._tensor, self._model)
        del self._tensor
        return array

    def lower(self) -> Node | Narrow:
        """A new node each time. The file is read only once."""
        return weight(self._array)

    def equals(self, other: "Initializer") -> bool:
        return self._array.dtype == other._array.dtype and np.array_equal(self._array, other._array, equal_nan=True)


def _constant_value(node: NodeProto) -> TensorProto | None:
    is_constant = node.op_type == "Constant" and not node.domain and len(node.output) == len(node.attribute) == 1
    return node.attribute[0].t if is_constant and node.attribute[0].HasField("t") else None


def weights_and_nodes(graph: GraphProto, path: Path) -> tuple[dict[str, Initializer], list[NodeProto]]:
    """A graph's initializers by name, and its nodes.

    An exporter may write a shared weight once for each use, as an initializer or a Constant. That makes one
    initializer, if the copies are equal. Otherwise onnxruntime takes the first or the last, depending on their size.
    """
    tensors: list[tuple[str, TensorProto | SparseTensorProto]] = [(tensor.name, tensor) for tensor in graph.initializer]
    tensors += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
    uses = Counter([*(name for name, _ in tensors), *(node.output[0] for node in graph.node if _constant_value(node))])
    nodes = []
    for node in graph.node:
        if (value := _constant_value(node)) and uses[node.output[0]] > 1:
            tensors.append((node.output[0], value))
        else:
            nodes.append(node)
    found: dict[str, Initializer] = {}
    for name, tensor in tensors:
        copy = Initializer(tensor, path)
        first = found.setdefault(text(name), copy)
        with blame(f"initializer {name!r}"):
            require(first is copy or first.equals(copy), "it is defined twice, with different values")
    return found, nodes
