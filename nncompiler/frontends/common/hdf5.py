"""Weights in an HDF5 file, as DLPrimitives and Caffe can write them. h5py is an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...ir import Array, CompileError, Shape, require
from .files import head
from .limits import most_unpacked, require_size


def recognizes(path: Path) -> bool:
    return head(path).startswith(b"\x89HDF")


class Hdf5File:
    """It follows nothing that could lead to another file: no links, and no external or virtual storage."""

    def __init__(self, path: Path) -> None:
        try:
            import h5py
        except ImportError:
            raise CompileError("reading HDF5 needs h5py: pip install 'nncompiler[hdf5]'") from None
        self._h5py, self._path = h5py, path
        self._unpacked = 0

    @contextmanager
    def _dataset(self, name: str) -> Iterator[Any]:
        """The dataset at a path from the root, or None."""
        try:
            with self._h5py.File(self._path, "r") as item:
                for part in filter(None, name.split("/")):
                    link = item.get(part, getlink=True) if isinstance(item, self._h5py.Group) else None
                    require(
                        link is None or isinstance(link, self._h5py.HardLink), "it is a link, which is not followed"
                    )
                    item = None if link is None else item[part]
                yield item if isinstance(item, self._h5py.Dataset) else None
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise CompileError(f"{str(self._path)!r} is damaged: {error}") from None

    def shape(self, name: str) -> Shape | None:
        with self._dataset(name) as dataset:
            return None if dataset is None else dataset.shape

    def read(self, name: str) -> Array:
        with self._dataset(name) as dataset:
            require(
                not (dataset.external or dataset.is_virtual), "its data lies in another file, which is not followed"
            )
            require(dataset.dtype.kind in "fiu", f"it holds {dataset.dtype}, not numbers")
            self._unpacked += dataset.nbytes
            require_size("with it the file expands to", self._unpacked, most_unpacked(self._path.stat().st_size))
            return np.asarray(dataset[()])
