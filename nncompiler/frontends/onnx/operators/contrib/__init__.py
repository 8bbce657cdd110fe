"""The operators that onnxruntime's optimisers and quantisers leave in a model.

ONNX has no schemas for them, so the signature of each lowering serves as one.
"""

from ..arguments import Lowering
from . import attention, fused, packed, products, quantized
from .schemas import schema_of

__all__ = ["CONTRIB_OPERATORS", "schema_of"]

_MICROSOFT = attention.OPERATORS | fused.OPERATORS | packed.OPERATORS | products.OPERATORS | quantized.OPERATORS

# By domain and name. Two have squatted in the standard domain since before opset 17 had a layer norm.
CONTRIB_OPERATORS: dict[tuple[str, str], Lowering] = {
    **{("com.microsoft", name): lowering for name, lowering in _MICROSOFT.items()},
    ("", "LayerNormalization"): fused.layer_norm,
    ("", "SimplifiedLayerNormalization"): fused.rms_norm,
}
