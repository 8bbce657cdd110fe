"""Checks on the files that a model is made of, whatever its format."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...ir import CompileError, require


@contextmanager
def reading() -> Iterator[None]:
    """Turn the operating system's complaints about a file into refusals."""
    try:
        yield
    except OSError as error:
        raise CompileError(f"it cannot be read: {error.strerror or error}") from None


def head(path: Path, size: int = 256) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def require_content(path: Path) -> None:
    """Refuse what a failed download leaves behind."""
    require(path.is_file(), "it is not a regular file")
    start = head(path)
    require(start, "the file is empty")
    is_pointer = start.startswith(b"version https://git-lfs")
    require(not is_pointer, "this is a Git LFS pointer; fetch the real file with `git lfs pull`")
    is_page = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype html", b"<html"))
    require(not is_page, "this is an HTML page; download the raw file, not the page that shows it")


def find_file(folder: Path, stem: str, suffixes: Sequence[str]) -> Path | None:
    """The file called `stem` with the first of `suffixes` that exists, in lower or upper case."""
    paths = (folder / (stem + spelled) for suffix in suffixes for spelled in (suffix, suffix.upper()))
    return next((path for path in paths if os.path.lexists(path)), None)


def graph_file(path: Path, suffix: str) -> Path | None:
    """For formats that are a folder with a file called graph: that file, given it or its folder."""
    if path.is_dir():
        return find_file(path, "graph", [suffix]) or find_file(path, "GRAPH", [suffix])
    return path if path.suffix.lower() == suffix else None


def sidecar(model: Path, name: str) -> Path:
    """The file that a model refers to by `name`, which must lie in the model's folder or below it.

    Download caches keep a model and its sidecars as links into one store, so the folder that the model's own link
    leads to counts as well.
    """
    require("\0" not in name, "this is not a file name")
    path = model.parent / name
    try:
        target = path.resolve()
    except RuntimeError:
        raise CompileError("its links form a loop") from None
    is_inside = target.is_relative_to(model.parent.resolve()) or (
        path.is_symlink() and target.parent == model.resolve().parent
    )
    require(is_inside, "it lies outside the model's folder")
    require(path.exists(), f"it is missing from the model's folder, {str(model.parent)!r}")
    require_content(path)
    return path
