"""ONNX's tensors and tensor types as NumPy arrays and ports."""

from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import GraphProto, SparseTensorProto, TensorProto, TensorShapeProto, ValueInfoProto, numpy_helper

from ...ir import Array, CompileError, DType, Port, TensorType, blame, require
from ...ir.types import ceil_div, format_shape
from ..files import companion, reading

DTYPES: dict[int, DType] = {
    TensorProto.BOOL: np.dtype(np.bool_),
    TensorProto.INT8: np.dtype(np.int8),
    TensorProto.INT16: np.dtype(np.int16),
    TensorProto.INT32: np.dtype(np.int32),
    TensorProto.INT64: np.dtype(np.int64),
    TensorProto.UINT8: np.dtype(np.uint8),
    TensorProto.UINT16: np.dtype(np.uint16),
    TensorProto.UINT32: np.dtype(np.uint32),
    TensorProto.UINT64: np.dtype(np.uint64),
    TensorProto.FLOAT16: np.dtype(np.float16),
    TensorProto.FLOAT: np.dtype(np.float32),
    TensorProto.DOUBLE: np.dtype(np.float64),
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


def _read_external(tensor: TensorProto, type: TensorType, model: Path) -> Array:
    fields = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    require(fields.get("location"), "its external data has no location")
    with blame(f"external data {fields['location']!r}"), reading():
        path = companion(model, fields["location"])
        offset, length = int(fields.get("offset", 0)), int(fields.get("length", type.nbytes))
        require(length == type.nbytes, f"its length is {length} bytes, but {type} takes {type.nbytes}")
        size = path.stat().st_size
        require(0 <= offset <= size - length, f"{length} bytes at offset {offset} do not fit in a file of {size}")
        return np.fromfile(path, type.dtype.newbyteorder("<"), type.size, offset=offset).reshape(type.shape)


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
        type = TensorType(element_type(tensor.data_type), tuple(tensor.dims))
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, type, model)
        return numpy_helper.to_array(tensor)
    except (ValueError, MemoryError) as error:
        raise CompileError(f"its data is damaged, or does not fit shape {format_shape(tensor.dims)}: {error}") from None


def _decode_nibbles(tensor: TensorProto | SparseTensorProto, model: Path) -> Array:
    """4-bit integers as int8. Each byte holds two, and the first is in its low bits."""
    assert isinstance(tensor, TensorProto)
    type, packed = TensorType(np.dtype(np.int8), tuple(tensor.dims)), TensorProto()
    packed.CopyFrom(tensor)
    packed.data_type, packed.dims[:] = TensorProto.UINT8, [ceil_div(type.size, 2)]
    octets = decode(packed, model).view(np.int8 if tensor.data_type == TensorProto.INT4 else np.uint8)
    return (np.stack([octets << 4, octets], 1) >> 4).view(np.int8).ravel()[: type.size].reshape(type.shape)


class Initializer:
    """A weight that is decoded on first use.

    Any part of a parsed file keeps all of it in memory, so the file is freed once every weight has let go of its part.
    """

    def __init__(self, tensor: TensorProto | SparseTensorProto, model: Path) -> None:
        self._tensor, self._model = tensor, model
        self.has_nibbles = isinstance(tensor, TensorProto) and tensor.data_type in (TensorProto.INT4, TensorProto.UINT4)

    @cached_property
    def value(self) -> Array:
        value = (_decode_nibbles if self.has_nibbles else decode)(self._tensor, self._model)
        del self._tensor
        return value


def initializers(graph: GraphProto, path: Path) -> dict[str, Initializer]:
    dense = [(tensor.name, Initializer(tensor, path)) for tensor in graph.initializer]
    sparse = [(tensor.values.name, Initializer(tensor, path)) for tensor in graph.sparse_initializer]
    found: dict[str, Initializer] = {}
    for name, initializer in dense + sparse:
        require(text(name) not in found, f"initializer {name!r} is defined twice")
        found[text(name)] = initializer
    return found
