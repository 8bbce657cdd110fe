"""The files that hold a network's parameters: DLPrimitives' own DLPW, and HDF5."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...ir import Array, CompileError, DType, Shape, TensorType, blame, require
from ...ir.types import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from ..common import hdf5
from ..common.files import head
from ..common.limits import LARGEST_TEXT, require_size
from ..common.lowering import convert
from ..common.text import decode
from .syntax import member, parse

_DTYPES = {
    "float": FLOAT32,
    "float32": FLOAT32,
    "half": FLOAT16,
    "float16": FLOAT16,
    "double": FLOAT64,
    "int": INT32,
    "int32": INT32,
    "int64": INT64,
}
_MAGIC = b"DLPW"
_PREAMBLE = len(_MAGIC) + 4


def element_type(name: str) -> DType:
    require(name in _DTYPES, f"type {name!r} is not one of {', '.join(_DTYPES)}")
    return _DTYPES[name]


class DlpwFile:
    """The magic, the big-endian length of a JSON header, that header, and then little-endian data."""

    def __init__(self, path: Path) -> None:
        length = int.from_bytes(head(path, _PREAMBLE)[len(_MAGIC) :], "big")
        require_size("its header takes", length, LARGEST_TEXT)
        self._path, self._data_start = path, _PREAMBLE + length
        self._data_size = path.stat().st_size - self._data_start
        require(self._data_size >= 0, "it is truncated")
        with blame("its header"):
            self._tensors = member(parse(decode(head(path, self._data_start)[_PREAMBLE:])), "tensors", dict)

    def shape(self, name: str) -> Shape | None:
        """None if the file has no such tensor."""
        if name not in self._tensors:
            return None
        return tuple(member(convert(self._tensors[name], dict), "shape", Sequence[int]))

    def read(self, name: str) -> Array:
        entry = self._tensors[name]
        type = TensorType(element_type(member(entry, "dtype", str, "float")), self.shape(name) or ())
        start, size = member(entry, "start", float), member(entry, "size", float)  # Either may pass 32 bits.
        require(size == type.nbytes, f"its size is given as {size:.0f} bytes, but {type} takes {type.nbytes}")
        is_inside = start.is_integer() and 0 <= start <= self._data_size - size
        require(is_inside, f"it lies beyond the end of {str(self._path)!r}, which may be truncated")
        offset = self._data_start + int(start)
        return np.fromfile(self._path, type.dtype.newbyteorder("<"), type.size, offset=offset).reshape(type.shape)


def open_parameters(path: Path) -> DlpwFile | hdf5.Hdf5File:
    with blame(f"weights file {str(path)!r}"):
        if head(path).startswith(_MAGIC):
            return DlpwFile(path)
        if hdf5.recognizes(path):
            return hdf5.Hdf5File(path)
        raise CompileError("it is neither DLPW nor HDF5")
