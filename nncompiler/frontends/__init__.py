"""Readers of model files. Each lowers its format into the IR, and imports nothing else of ours."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..ir import CompileError, blame, require
from . import caffe, dlprim, nnef, nnir, onnx, pytorch, saved
from .common.files import reading, require_content
from .decoders import folders, gguf_files
from .source import Encode, Request, Source

__all__ = ["Source", "open_model"]


class Format(NamedTuple):
    name: str
    recognizes: Callable[[Path], bool]
    open: Callable[[Path, Request], Source]
    has_weights_file: bool = False
    takes_random_weights: bool = False


FORMATS = (  # DLPrimitives takes any JSON, so the other formats that are JSON come before it.
    Format("torch.export", pytorch.recognizes, pytorch.open_model),
    Format("GGUF", gguf_files.recognizes, gguf_files.open_model),
    Format("ONNX", onnx.recognizes, onnx.open_model),
    Format("saved IR", saved.recognizes, saved.open_model),
    Format("NNEF", nnef.recognizes, nnef.open_model, takes_random_weights=True),
    Format("NNIR", nnir.recognizes, nnir.open_model, takes_random_weights=True),
    Format("Hugging Face", folders.recognizes, folders.open_model),
    Format("DLPrimitives JSON", dlprim.recognizes, dlprim.open_model, has_weights_file=True, takes_random_weights=True),
    Format("Caffe", caffe.recognizes, caffe.open_model, has_weights_file=True, takes_random_weights=True),
)


def _format_of(path: Path) -> Format:
    for format in FORMATS:
        if format.recognizes(path):
            return format
    raise CompileError(f"this is not a model in a known format ({', '.join(format.name for format in FORMATS)})")


def open_model(
    path: Path,
    *,
    outputs: Sequence[str] | None = None,
    weights: Path | None = None,
    random_weights: bool = False,
    bound: int | None = None,
    context: int | None = None,
    encode: Encode | None = None,
) -> Source:
    """Read a model in whichever format it has. `outputs` names tensors to compute in place of its own outputs."""
    with blame(repr(str(path))), reading():
        require(path.exists(), "there is no such file or folder")
        if not path.is_dir():
            require_content(path)
        format = _format_of(path)
        does_not_apply = f"does not apply to {format.name}, which has its weights with it"
        require(format.has_weights_file or weights is None, f"--weights {does_not_apply}")
        require(format.takes_random_weights or not random_weights, f"--random-weights {does_not_apply}")
        require(outputs is None or outputs, "the graph has no outputs")
        return format.open(path, Request(outputs, weights, random_weights, bound, context, encode))
