"""The ONNX frontend."""

from pathlib import Path

from ..source import Request, Source
from .operators.arguments import NeedsValuesError
from .reader import parse, read_model, recognizes


def open_model(path: Path, request: Request) -> Source:
    if request.context is None:
        return read_model(parse(path), path, request)
    from .decoders import read_decoder  # Only language models wait for the import of gguf.

    return read_decoder(parse(path), path, request)
