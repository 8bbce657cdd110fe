"""The operators outside the standard: what onnxruntime's optimisers and quantisers write, and ONNX's old experiments.

ONNX has no schemas for them, so the signature of each lowering serves as one.
"""

from ..arguments import Lowering
from . import attention, experimental, fused, packed, products, quantized
from .schemas import schema_of

__all__ = ["CONTRIB_OPERATORS", "STANDARDIZED", "schema_of"]

_MICROSOFT = attention.OPERATORS | fused.OPERATORS | packed.OPERATORS | products.OPERATORS | quantized.OPERATORS

# By domain and name. Two have squatted in the standard domain since before opset 17 had a layer norm.
CONTRIB_OPERATORS: dict[tuple[str, str], Lowering] = {
    **{("com.microsoft", name): lowering for name, lowering in _MICROSOFT.items()},
    **{("", name): lowering for name, lowering in experimental.OPERATORS.items()},
    ("", "LayerNormalization"): fused.layer_norm,
    ("", "SimplifiedLayerNormalization"): fused.rms_norm,
}

# Those that later joined the standard unchanged, each with its name there and the opset that brought it.
STANDARDIZED: dict[tuple[str, str], tuple[str, int]] = {
    ("", "DynamicSlice"): ("Slice", 10),
    ("", "ThresholdedRelu"): ("ThresholdedRelu", 10),
    ("com.microsoft", "GatherND"): ("GatherND", 11),
    ("com.microsoft", "GridSample"): ("GridSample", 16),
    ("com.microsoft", "Trilu"): ("Trilu", 14),
}
