"""Where a model's files are: in a folder, or in a tar archive, which is read into memory and never extracted."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from ...ir import CompileError, blame, require
from ..common import limits
from ..common.files import find_file, head, sidecar
from ..common.text import decode, read_text
from ..common.weights import ADVICE, tensor_file

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_TAR_MAGIC = slice(257, 262)
_GRAPH_FILE = "graph.nnef"


class Folder:
    def __init__(self, graph: Path) -> None:
        self._graph, self.name = graph, graph.name

    def graph(self) -> str:
        return read_text(self._graph)

    def quantization(self) -> str | None:
        found = find_file(self._graph.parent, "graph", [".quant"])
        return read_text(sidecar(self._graph, found.name)) if found and found.stat().st_size else None

    def tensor(self, label: str) -> bytes:
        path = tensor_file(self._graph, label, ".dat")
        limits.require_size("its file holds", path.stat().st_size, limits.LARGEST_NNEF_TENSOR)
        return path.read_bytes()


def is_archive(path: Path) -> bool:
    start = head(path, _TAR_MAGIC.stop) if path.is_file() else b""
    return start.startswith(tuple(_DECOMPRESSORS)) or start[_TAR_MAGIC] == b"ustar"


class _LimitedStream(io.RawIOBase):
    """A stream that refuses to give more than a limit, headers and all."""

    def __init__(self, stream: Any, limit: int) -> None:
        self._stream, self._limit, self._given = stream, limit, 0

    def require_room(self, size: int) -> None:
        limits.require_size("it unpacks to at least", size, self._limit)

    def read(self, size: int = -1) -> bytes:
        data: bytes = self._stream.read(size)
        self._given += len(data)
        self.require_room(self._given)
        return data


def _member_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    require(not path.is_absolute() and ".." not in path.parts, f"its entry {name!r} lies outside the archive")
    return path.with_suffix(path.suffix.lower()) if path.suffix else path


def _read_members(stream: _LimitedStream) -> dict[PurePosixPath, bytes]:
    files: dict[PurePosixPath, bytes] = {}
    declared = 0  # A sparse file is larger than the bytes that the stream gives for it.
    with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
        for number, member in enumerate(archive, 1):
            require(number <= limits.MOST_NODES, f"it has more than {limits.MOST_NODES:,} entries, which is the limit")
            path = _member_path(member.name)
            declared += max(member.size, 0)
            stream.require_room(declared)
            if member.islnk() and _member_path(member.linkname) in files:
                files[path] = files[_member_path(member.linkname)]
            elif not member.isdir():
                require(member.isfile(), f"its entry {member.name!r} is a link or a device, which is not followed")
                content = archive.extractfile(member)
                files[path] = content.read() if content else b""
    while stream.read(limits.MIB):  # The checksum comes last.
        pass
    return files


class Archive:
    """The model may lie in a folder within it."""

    name = _GRAPH_FILE

    def __init__(self, path: Path) -> None:
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if head(path).startswith(magic)), open)
        try:
            with opener(path, "rb") as stream:
                self._files = _read_members(_LimitedStream(stream, limits.most_unpacked(path.stat().st_size)))
        except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError, ValueError, RecursionError) as error:
            raise CompileError(f"this is not a tar archive, or it is truncated or damaged: {error}") from None
        graphs = [file for file in self._files if file.name.lower() == _GRAPH_FILE]
        require(len(graphs) == 1, f"an NNEF archive holds one {_GRAPH_FILE}, and this one has {len(graphs)}")
        self._graph = graphs[0]

    def graph(self) -> str:
        return decode(self._files[self._graph])

    def quantization(self) -> str | None:
        return decode(self._files.get(self._graph.with_name("graph.quant"), b"")) or None

    def tensor(self, label: str) -> bytes:
        name = f"{label}.dat"
        with blame(f"file {name!r}"):
            require(".." not in PurePosixPath(name).parts, "it lies outside the model's folder")
            require(self._graph.parent / name in self._files, f"it is missing from the archive; {ADVICE}")
        return self._files[self._graph.parent / name]
