"""The PyTorch frontend. This module does not import torch, which is optional; those beside it do."""

from importlib.util import find_spec
from pathlib import Path

from ...ir import require
from ..source import Request, Source


def recognizes(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".pt2"


def open_model(path: Path, request: Request) -> Source:
    require(find_spec("torch"), "reading a torch.export program needs PyTorch: pip install torch")
    from .exported import load_program

    return load_program(path, request.outputs)
