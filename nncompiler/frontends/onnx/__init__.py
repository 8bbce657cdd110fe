"""The ONNX frontend."""

from .operators.arguments import NeedsValuesError
from .reader import open_model, recognizes
