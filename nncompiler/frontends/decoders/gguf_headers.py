"""The keys and the tensors that a GGUF file lists, whatever model they make."""

import re
import struct
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType

from ...ir import Array, CompileError, blame, require
from ...ir.types import UINT8
from ..common.files import head, sidecar
from .settings import Settings
from .weights import Tensor

MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")


class _Reader(GGUFReader):
    """It stops at the end of the file, and takes an array at once, where its base spends 50 µs on each element."""

    def _require_within(self, end: int) -> None:
        require(end <= len(self.data), f"it is truncated or damaged: it has {len(self.data):,} bytes, and needs more")

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        require(self.byte_order == "I", "big-endian GGUF is not supported")
        self._require_within(offset + np.dtype(dtype).itemsize * int(count))
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = GGUFValueType(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        require(kind != GGUFValueType.ARRAY, "arrays of arrays are not supported")
        end, types = orig_offs + 12, [GGUFValueType.ARRAY, kind]
        if kind != GGUFValueType.STRING:
            numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
            return end + numbers.nbytes - orig_offs, [numbers], [0], types
        self._require_within(end + count * _LENGTH.size)
        data, strings = self.data.data, []
        for _ in range(count):
            self._require_within(start := end + _LENGTH.size)
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end])
        self._require_within(end)
        return end - orig_offs, strings, list(range(count)), types


class Header(NamedTuple):
    fields: dict[str, Any]
    tensors: dict[str, Tensor]


def _rows(path: Path, offset: int, size: int, length: int) -> Array:
    return np.fromfile(path, UINT8, size, offset=offset).reshape(length, -1)


def _read_one(path: Path) -> Header:
    require(head(path).startswith(MAGIC), "this is not a GGUF file")
    try:
        reader = _Reader(path)
        fields = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, KeyError, IndexError) as error:
        raise CompileError(f"it is damaged, or too new for the gguf package: {error}") from None
    tensors = {}
    for each in reader.tensors:
        shape = tuple(reversed(each.shape.tolist()))
        read = partial(_rows, path, each.data_offset, each.n_bytes, shape[0] if len(shape) > 1 else 1)
        tensors[each.name] = Tensor(each.tensor_type.name, shape, read)
    return Header(fields, tensors)


def read_header(path: Path) -> Header:
    """With the tensors of all its parts, if the file is the first of several."""
    header = _read_one(path)
    keys = Settings(header.fields)
    count = keys.count("split.count", 1, least=0)
    require(keys.count("split.no", 0, least=0) == 0, f"it is a later part of a model in {count} files: name the first")
    for number in range(2, count + 1):
        name, found = re.subn(r"-00001(?=-of-\d+\.\w+$)", f"-{number:05}", path.name)
        require(found, f"it is the first of {count} parts, so its name must end in -00001-of-{count:05}.gguf")
        with blame(name):
            tensors = _read_one(sidecar(path, name)).tensors
            require(tensors.keys().isdisjoint(header.tensors), "it repeats tensors of an earlier part")
        header.tensors.update(tensors)
    return header
