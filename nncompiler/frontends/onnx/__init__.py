"""The ONNX frontend."""

from pathlib import Path

from ..source import Request, Source
from .decoders import read_decoder
from .operators.arguments import NeedsValuesError
from .reader import parse, read_model, recognizes


def open_model(path: Path, request: Request) -> Source:
    read = read_model if request.context is None else read_decoder
    return read(parse(path), path, request)
