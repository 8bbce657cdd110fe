"""The lowerings of ATen's operators, by name. None of them imports torch.

A lowering takes its operator's arguments as the schema has them, with nodes for tensors, and returns its results. It
need not bring them to their final type. A name stands for every overload that has no entry of its own.
"""

from . import (
    attention,
    creation,
    indexing,
    normalization,
    pointwise,
    pooling,
    products,
    quantization,
    reductions,
    sampling,
    shapes,
)
from .call import Call, Check, Lowering, Session

__all__ = ["OPERATORS", "Call", "Check", "Lowering", "Session"]

_MODULES = (
    *(attention, creation, indexing, normalization, pointwise, pooling),
    *(products, quantization, reductions, sampling, shapes),
)

OPERATORS: dict[str, Lowering] = {name: lowering for module in _MODULES for name, lowering in module.OPERATORS.items()}
