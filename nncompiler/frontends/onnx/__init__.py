"""The ONNX frontend."""

from .operators.arguments import NeedsValuesError
from .reader import open_model, recognizes

__all__ = ["NeedsValuesError", "open_model", "recognizes"]
