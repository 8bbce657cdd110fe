"""Read a model's inputs from NumPy's files."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from .errors import CompileError, blame, require
from .types import Array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with blame(repr(str(path))):
            yield
    except OSError as error:
        raise CompileError(f"{str(path)!r}: {error.strerror or error}") from None
    except (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise CompileError(f"{str(path)!r} is damaged, or does not hold plain NumPy arrays: {error}") from None


def _read(file: IO[bytes]) -> Array:
    with file:
        array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_array(path: Path) -> Array:
    with _reading(path):
        return _read(path.open("rb"))


def read_archive(path: Path, names: Sequence[str]) -> list[Array]:
    """Arrays are found by name, except that a lone array feeds a lone input."""
    with _reading(path), zipfile.ZipFile(path) as archive:
        held = [member.removesuffix(".npy") for member in archive.namelist() if member.endswith(".npy")]
        wanted = held if len(held) == len(names) == 1 else list(names)
        require(set(wanted) <= set(held), f"it holds {held}, and the model's inputs are {wanted}")
        return [_read(archive.open(f"{name}.npy")) for name in wanted]
