"""Readers of model files. Each lowers its format into the IR, and imports nothing else of ours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ir import CompileError, blame, require
from . import onnx, saved
from .files import reading, require_content
from .source import Source

__all__ = ["Source", "open_model"]


class Format(NamedTuple):
    name: str
    recognizes: Callable[[Path], bool]
    open: Callable[[Path, Sequence[str] | None], Source]


FORMATS = (
    Format("saved IR", saved.recognizes, saved.open_model),
    Format("ONNX", onnx.recognizes, onnx.open_model),
)


def open_model(
    path: Path, *, outputs: Sequence[str] | None = None, weights: Path | None = None, random_weights: bool = False
) -> Source:
    """Read a model in whichever format it has. `outputs` names tensors to compute in place of its own outputs."""
    with blame(repr(str(path))), reading():
        require(path.exists(), "there is no such file or folder")
        if not path.is_dir():
            require_content(path)
        for format in FORMATS:
            if format.recognizes(path):
                return format.open(path, outputs)
        raise CompileError(f"this is not a model in a known format ({', '.join(format.name for format in FORMATS)})")
