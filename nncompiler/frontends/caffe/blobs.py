"""A net's weights, matched to its layers by name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count, dropwhile, takewhile
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...ir import Array, CompileError, Node, Shape, TensorType, blame, require
from ...ir.types import FLOAT32, format_shape
from ..common import hdf5
from ..common.network import check_shape
from ..common.weights import WeightStore, no_weights_file, require_shape
from .messages import layers_of, read_binary, text

SUFFIXES = (".caffemodel", ".caffemodel.h5", ".h5")
_LEGACY_AXES = ("num", "channels", "height", "width")


class Blob(NamedTuple):
    shape: Shape
    read: Callable[[], Array]


def _from_message(blob: Any) -> Blob:
    is_legacy = any(map(blob.HasField, _LEGACY_AXES))
    shape = tuple(getattr(blob, axis) for axis in _LEGACY_AXES) if is_legacy else tuple(blob.shape.dim)

    def read() -> Array:
        values = blob.double_data or blob.data
        require(len(values) == prod(shape), f"it has {len(values)} values for shape {format_shape(shape)}")
        return np.array(values, FLOAT32)

    return Blob(shape, read)


def _from_hdf5(file: hdf5.Hdf5File, layer: str, position: int) -> Blob | None:
    name = f"data/{layer}/{position}"
    shape = file.shape(name)
    return None if shape is None else Blob(shape, partial(file.read, name))


def _significant_axes(shape: Shape) -> Shape:
    """Old blobs have four axes whatever they hold, and forks put a vector along any of them."""
    extents = tuple(extent for extent in shape if extent != 1)
    return extents if len(extents) <= 1 else tuple(dropwhile(lambda extent: extent == 1, shape))


class Blobs:
    """`layers` are the net's own, which may hold blobs too. Those in `path` take their place."""

    def __init__(self, model: Path, layers: Sequence[Any], path: Path | None, *, random: bool) -> None:
        self._model, self._path, self._random = model, path, random
        self._store = WeightStore(random=random)
        self._stored = self._by_layer(layers)
        self._hdf5: hdf5.Hdf5File | None = None
        if path is not None:
            with blame(f"weights file {str(path)!r}"):
                if hdf5.recognizes(path):
                    self._hdf5 = hdf5.Hdf5File(path)
                else:
                    self._stored |= self._by_layer(layers_of(read_binary(path, "Weights")))
        self._shared_as: dict[tuple[str, int], str] = {}
        self._sharers: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for layer in layers:
            for position, spec in enumerate(layer.param):
                if name := text(getattr(spec, "name", spec)):  # A V1 layer has only the name.
                    self._shared_as[text(layer.name), position] = name
                    self._sharers[name].append((text(layer.name), position))

    @staticmethod
    def _by_layer(layers: Iterable[Any]) -> dict[str, list[Blob]]:
        stored: dict[str, list[Blob]] = {}
        for layer in (layer for layer in layers if layer.blobs):
            require(text(layer.name) not in stored, f"two layers with weights are named {text(layer.name)!r}")
            stored[text(layer.name)] = list(map(_from_message, layer.blobs))
        return stored

    def _find(self, layer: str, position: int) -> Blob | None:
        found = None if self._hdf5 is None else _from_hdf5(self._hdf5, layer, position)
        stored = self._stored.get(layer, [])
        return found or (stored[position] if position < len(stored) else None)

    def fetch(self, layer: str, shapes: Sequence[Shape]) -> list[Node]:
        if not self._random:
            stored = len(list(takewhile(bool, (self._find(layer, position) for position in count()))))
            require(stored <= len(shapes), f"it takes {len(shapes)} blob(s), but {stored} are stored for it")
        return [self._get(layer, position, shape) for position, shape in enumerate(shapes)]

    def _get(self, layer: str, position: int, shape: Shape) -> Node:
        check_shape(shape)
        own = (layer, position)
        places = self._sharers[self._shared_as[own]] if own in self._shared_as else [own]
        name = "{}[{}]".format(*places[0])
        return self._store.get(name, TensorType(FLOAT32, shape), partial(self._read, places, shape))

    def _read(self, places: Sequence[tuple[str, int]], shape: Shape) -> Array:
        blob = next(filter(None, (self._find(*place) for place in places)), None)
        if blob is None:
            if self._path is None and not self._stored:
                raise no_weights_file(self._model, SUFFIXES[:1])
            raise CompileError(f"it is missing from {str(self._path or self._model)!r}")
        if _significant_axes(blob.shape) != _significant_axes(shape):
            require_shape(blob.shape, shape)
        return blob.read().reshape(shape)
